//! Generates the stored records. `protox` parses the schema, so a build needs no `protoc`.

use protox::prost_reflect::prost_types::field_descriptor_proto::{Label, Type};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut schema = protox::compile(["stored.proto"], ["proto"])?;
    // proto3 cannot say that a message field is always present, and each would become an `Option`.
    let messages = schema.file.iter_mut().flat_map(|file| &mut file.message_type);
    for field in messages.flat_map(|message| &mut message.field) {
        if (field.r#type(), field.label(), field.oneof_index)
            == (Type::Message, Label::Optional, None)
        {
            field.set_label(Label::Required);
        }
    }
    Ok(prost_build::Config::new()
        .btree_map(["."])
        .bytes([
            "Manifest.summary",
            "LogRecord.summary",
            "Session.settings",
            "Session.progress",
            "SessionStep.progress",
        ])
        .boxed("BatchHead.session_step")
        .type_attribute("HubId", "#[derive(PartialOrd, Ord)]")
        .compile_fds(schema)?)
}
