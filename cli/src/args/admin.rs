//! The subcommands and flags of `admin`.

use std::time::Duration;

use clap::{
    Subcommand,
    builder::{BoolishValueParser, NonEmptyStringValueParser},
};
use owlpost::{MessageId, SubscriberId, Topic, admin::Seek};

use super::{
    clients::ClientArgs,
    values::{age, seek, size},
};

#[derive(Debug, clap::Args)]
pub(crate) struct AdminArgs {
    #[command(subcommand)]
    pub(crate) command: AdminCommand,

    /// Print a JSON object for each row, in place of a table
    #[arg(long, global = true, value_parser = BoolishValueParser::new())]
    pub(crate) json: bool,

    /// Makes a repeated move, drain, rebalance or delete follow the first one, and start nothing
    #[arg(long, global = true, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) nonce: Option<String>,

    /// Return once a move, drain, rebalance, delete or abort is submitted, and leave it running
    #[arg(long, global = true, value_parser = BoolishValueParser::new())]
    pub(crate) no_wait: bool,

    #[command(flatten)]
    pub(crate) client: ClientArgs,
}

#[derive(Debug, Subcommand)]
pub(crate) enum AdminCommand {
    /// List the live hubs
    Hubs,
    /// List topics, with their owners and sizes
    Topics(Listing),
    /// List a topic's subscriptions, with their backlogs and holders
    Subscriptions {
        /// The topic
        topic: Topic,
        #[command(flatten)]
        listing: Listing,
    },
    /// List the latest takeovers, newest first
    Takeovers,
    /// Move a topic to another hub
    Move {
        /// The topic
        topic: Topic,
        /// The hub's address, as `hubs` lists it
        #[arg(long, value_name = "HUB")]
        to: String,
    },
    /// Move every topic off a hub, and give it no more until it restarts
    Drain {
        /// The hub's address, as `hubs` lists it
        hub: String,
        /// Let a drained hub take topics again
        #[arg(long, value_parser = BoolishValueParser::new())]
        undo: bool,
    },
    /// Move topics until the hubs have equally many
    Rebalance,
    /// Let the hubs use the newest storage format. Older hubs then refuse the store, so there is no way back
    Upgrade,
    /// Delete a topic, with its messages and subscriptions
    Delete {
        /// The topic
        topic: Topic,
    },
    /// Delete a subscription, whoever holds it
    Unsubscribe {
        /// The topic
        topic: Topic,
        /// The subscriber id
        name: SubscriberId,
    },
    /// Choose a subscription's next message
    Seek {
        /// The topic
        topic: Topic,
        /// The subscriber id
        name: SubscriberId,
        /// A message id, `earliest`, `latest`, or a time such as 2026-12-25T08:00:00+01:00 or '2h ago'. With no zone it is UTC
        #[arg(long, value_name = "ID|TIME", value_parser = seek)]
        to: Seek,
    },
    /// List a shared subscription's dead letters
    Dead {
        /// The topic
        topic: Topic,
        /// The subscriber id
        name: SubscriberId,
        /// Only messages after this one
        #[arg(long, value_name = "ID")]
        after: Option<MessageId>,
        /// Stop after this many rows [default: all]
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Have dead letters delivered again, with no attempts against them
    Redrive(DeadLetters),
    /// Forget dead letters
    Discard(DeadLetters),
    /// Show or set how much a topic keeps beyond what its subscriptions need
    Retention {
        /// The topic
        topic: Topic,
        /// Drop older messages; 0 drops at once all that no subscription needs
        #[arg(long, value_name = "TIME|unlimited|default", value_parser = |text: &str| setting(text, age))]
        max_age: Option<Setting<Duration>>,
        /// Drop the oldest messages while the topic is larger; 0 drops all of those too
        #[arg(long, value_name = "SIZE|unlimited|default", value_parser = |text: &str| setting(text, size))]
        max_size: Option<Setting<u64>>,
    },
    /// List the quotas, or show or change that of one prefix
    Quota(QuotaArgs),
    /// List the operations that are under way, and recent results
    Procedures {
        /// Show only this one
        id: Option<u64>,
        /// Leave out those that have finished
        #[arg(long, value_parser = BoolishValueParser::new())]
        unfinished: bool,
    },
    /// Stop a procedure, and roll it back
    Abort {
        /// Its id, as `procedures` lists it
        id: u64,
        /// Leave it alone if it has started
        #[arg(long, value_parser = BoolishValueParser::new())]
        only_queued: bool,
    },
    /// End a stuck procedure as it stands, with no rollback
    Bypass {
        /// Its id, as `procedures` lists it
        id: u64,
        /// How long to wait for a step that is running; at most 5s
        #[arg(long, value_name = "TIME", default_value = "5s", value_parser = age)]
        wait: Duration,
        /// After that wait, cut the step short
        #[arg(long, value_parser = BoolishValueParser::new())]
        force: bool,
        /// Bypass its unfinished children too
        #[arg(long, value_parser = BoolishValueParser::new())]
        recursive: bool,
    },
}

#[derive(Debug, clap::Args)]
pub(crate) struct DeadLetters {
    /// The topic
    pub(crate) topic: Topic,
    /// The subscriber id
    pub(crate) name: SubscriberId,
    /// Only this one [default: all]
    #[arg(long, value_name = "ID")]
    pub(crate) message: Option<MessageId>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Listing {
    /// Only names that start with this
    #[arg(long, value_name = "TEXT")]
    pub(crate) prefix: Option<String>,

    /// Only names after this one
    #[arg(long, value_name = "NAME")]
    pub(crate) after: Option<String>,

    /// Stop after this many rows [default: all]
    #[arg(long, value_name = "N")]
    pub(crate) limit: Option<usize>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct QuotaArgs {
    /// The start of the topics' names; '' covers all
    pub(crate) prefix: Option<String>,
    /// What their messages, current values and dead letters may take in all
    #[arg(long, value_name = "SIZE|unlimited", value_parser = size, requires = "prefix")]
    pub(crate) stored: Option<u64>,
    /// How many topics there may be
    #[arg(long, value_name = "N|unlimited", value_parser = amount, requires = "prefix")]
    pub(crate) topics: Option<u64>,
    /// How many subscriptions they may have in all
    #[arg(long, value_name = "N|unlimited", value_parser = amount, requires = "prefix")]
    pub(crate) subscriptions: Option<u64>,
    /// Messages published a second
    #[arg(long, value_name = "N|unlimited", value_parser = amount, requires = "prefix")]
    pub(crate) message_rate: Option<u64>,
    /// Bytes published a second
    #[arg(long, value_name = "SIZE|unlimited", value_parser = size, requires = "prefix")]
    pub(crate) byte_rate: Option<u64>,
    /// The age limit of each topic that has none of its own
    #[arg(long, value_name = "TIME|unlimited|default", value_parser = |text: &str| setting(text, age), requires = "prefix")]
    pub(crate) max_age: Option<Setting<Duration>>,
    /// The size limit of each topic that has none of its own
    #[arg(long, value_name = "SIZE|unlimited|default", value_parser = |text: &str| setting(text, size), requires = "prefix")]
    pub(crate) max_size: Option<Setting<u64>>,
    /// Remove the prefix's quota and retention
    #[arg(long, value_parser = BoolishValueParser::new(), requires = "prefix", conflicts_with_all = ["stored", "topics", "subscriptions", "message_rate", "byte_rate", "max_age", "max_size"])]
    pub(crate) remove: bool,
}

fn amount(text: &str) -> Result<u64, &'static str> {
    if text == "unlimited" {
        Ok(u64::MAX)
    } else {
        text.parse().map_err(|_| "expected a number from 0 up, or `unlimited`")
    }
}

/// `None` is `default`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setting<T>(pub(crate) Option<T>);

fn setting<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<Setting<T>, String> {
    (text != "default")
        .then(|| parse(text))
        .transpose()
        .map(Setting)
        .map_err(|why| format!("{why}, or `default`"))
}
