//! The flags of `token`.

use std::{path::PathBuf, time::Duration};

use clap::builder::NonEmptyStringValueParser;

use super::values::duration;

#[derive(Debug, clap::Args)]
#[command(after_help = "In a PATTERN, * stands for any text. Each of those flags may be repeated.")]
pub(crate) struct TokenArgs {
    /// A shared secret, or a private key in PEM
    #[arg(long, value_name = "FILE")]
    pub(crate) key: PathBuf,

    /// The name of the servers' key file, without its extension [default: they try each key]
    #[arg(long, value_name = "NAME")]
    pub(crate) kid: Option<String>,

    /// Topics to publish to
    #[arg(long, value_name = "PATTERN")]
    pub(crate) publish: Vec<String>,

    /// Topics to read
    #[arg(long, value_name = "PATTERN")]
    pub(crate) subscribe: Vec<String>,

    /// Subscriptions of those topics to hold, take over, acknowledge and delete
    #[arg(long, value_name = "PATTERN")]
    pub(crate) id: Vec<String>,

    /// Narrows --publish and --subscribe to the subjects that this filter matches
    #[arg(long, value_name = "FILTER")]
    pub(crate) subject: Vec<owlpost::Filter>,
    /// Topics to administer; '*' covers hubs and procedures too
    #[arg(long, value_name = "PATTERN")]
    pub(crate) admin: Vec<String>,

    /// The topic that its MQTT connections use, in place of the proxy's --mqtt-topic
    #[arg(long, value_name = "NAME")]
    pub(crate) mqtt_topic: Option<owlpost::Topic>,
    /// How long the token lasts
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
    pub(crate) ttl: Duration,

    /// The servers' --token-audience, if they have one
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) token_audience: Option<String>,

    /// The servers' --token-issuer, if they have one
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) token_issuer: Option<String>,
}
