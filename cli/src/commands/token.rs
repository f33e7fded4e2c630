//! `owlpost token`.

use std::{
    io::{self, Write},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use owlpost_server::auth::{Claims, PublishGrant, SubscribeGrant};

use crate::{args::TokenArgs, secrets};

pub(crate) fn run(args: TokenArgs) -> Result<()> {
    let TokenArgs {
        key,
        kid,
        publish,
        subscribe,
        id,
        subject,
        admin,
        mqtt_topic,
        ttl,
        token_audience,
        token_issuer,
    } = args;
    ensure!(
        [&publish, &subscribe, &admin].iter().any(|patterns| !patterns.is_empty()),
        "the token would grant nothing; add --publish, --subscribe or --admin"
    );
    ensure!(id.is_empty() || !subscribe.is_empty(), "--id needs --subscribe");
    ensure!(
        subject.is_empty() || publish.len() + subscribe.len() > 0,
        "--subject needs --publish or --subscribe"
    );
    let mut claims =
        Claims::until(SystemTime::now().checked_add(ttl).context("--ttl is too long")?);
    token_audience.iter().for_each(|audience| claims.set_audience(audience));
    token_issuer.iter().for_each(|issuer| claims.set_issuer(issuer));
    let ids = if id.is_empty() { vec![None] } else { id.into_iter().map(Some).collect() };
    let with_each_id = |topic| ids.iter().map(move |id| SubscribeGrant::new(topic, id.clone()));
    let (grants, subscribe) = (&mut claims.grants, subscribe.iter().flat_map(with_each_id));
    if subject.is_empty() {
        (grants.publish, grants.subscribe) = (publish, subscribe.collect());
    } else {
        grants.publish_subjects =
            publish.iter().map(|topic| PublishGrant::new(topic, subject.clone())).collect();
        grants.subscribe = subscribe.map(|grant| grant.with_subjects(subject.clone())).collect();
    }
    (grants.admin, grants.mqtt_topic) = (admin, mqtt_topic.map(|topic| topic.to_string()));

    let token = (claims.sign(kid.as_deref(), &secrets::read(&key)?))
        .with_context(|| format!("cannot sign with {}", key.display()))?;
    writeln!(io::stdout(), "{}", token.expose()).context("cannot write to standard output")
}
