//! What earlier versions stored still opens.

use owlpost_integration::fixture::Fixture;

#[tokio::test(start_paused = true)]
async fn every_fixture_opens_whole() {
    if let Ok(name) = std::env::var("WRITE_FIXTURE") {
        Fixture::named(&name).write().await;
    }
    assert!(!Fixture::all().is_empty());
    for fixture in Fixture::all() {
        println!("{fixture:?}");
        fixture.check().await;
    }
}
