//! Generates the wire types. `protox` parses the schema, so a build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let schema = protox::compile(["hedwig.proto"], ["proto"])?;
    let mut config = prost_build::Config::new();
    config.bytes(["."]);
    // Every frame is moved at the size of its largest form; these are large and off the hot path.
    for field in [
        "PubSubRequest.publish_request",
        "PubSubRequest.subscribe_request",
        "PubSubRequest.extension.attach",
        "PubSubRequest.extension.admin",
        "PubSubResponse.extension.admin",
        "Publish.session",
        "Attached.session",
        "PubSubResponse.message",
        "PubSubResponse.response_body",
    ] {
        config.boxed(format!(".owlpost.{field}"));
    }
    Ok(config.compile_fds(schema)?)
}
