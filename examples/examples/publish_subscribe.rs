//! Publishes a message, and reads a durable subscription up to it.

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = owlpost::connect(owlpost_examples::server()).await?;
    let receipt = client.publish("orders", "two owls, please").await?;

    let mut orders = client.subscribe("orders", "billing").await?;
    loop {
        let order = orders.recv().await?;
        println!("order {}: {}", order.id(), String::from_utf8_lossy(order.payload()));
        order.ack();
        if order.id() >= receipt.id() {
            return Ok(orders.close().await?);
        }
    }
}
