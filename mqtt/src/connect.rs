//! From a connection's first byte to its CONNACK.

use std::{future::poll_fn, net::SocketAddr, time::Duration};

use owlpost::{
    Error, SubscriberId, Token, Topic,
    relay::{HolderId, Operation, Presence},
};
use owlpost_protocol::session::SessionAttach;
use owlpost_proxy::gateway::Caller;
use rmqtt_codec::{
    v5::{Connect, ConnectAck, Packet},
    version::ProtocolVersion,
};
use tokio::time::{Instant, timeout_at};

use crate::{
    Mqtt,
    codec::{self, MAX_PACKET_BYTES, Output},
    hub::{self, Attachment},
    message::will_to_message,
    refusal::{Code, Refusal},
    session::{Identity, MAX_ALIASES, MAX_WINDOW, RECEIVE_MAXIMUM, Session, expiry_of},
    socket::Socket,
};

/// A client that has been accepted. Its CONNACK is in the session's output.
pub(crate) struct Accepted {
    pub(crate) session: Session,
    pub(crate) caller: Caller,
    pub(crate) attachment: Attachment,
    pub(crate) keep_alive: Duration,
    pub(crate) window: u16,
}

/// Reads the CONNECT, and has `output` speak its version. There is none if the client has hung up, as a balancer's
/// health check does.
pub(crate) async fn read(
    socket: &mut Socket,
    deadline: Instant,
    output: &mut Output,
) -> Result<Option<Box<Connect>>, Refusal> {
    output.version = loop {
        if let Some(version) = codec::version_of(&mut socket.input)? {
            break version;
        }
        match timeout_at(deadline, poll_fn(|cx| socket.poll_read(cx))).await {
            Ok(Ok(())) => {}
            Ok(Err(_)) => return Ok(None),
            Err(_) => return Err(Code::ProtocolError.because("no whole CONNECT has come in time")),
        }
    };
    let Some(Packet::Connect(connect)) = codec::decode(output.version, &mut socket.input)? else {
        return Ok(None);
    };
    output.limit(&connect);
    Ok(Some(connect))
}

fn authenticate(mqtt: &Mqtt, peer: SocketAddr, connect: &Connect) -> Result<Caller, Refusal> {
    if connect.auth_method.is_some() {
        return Err(Code::BadAuthenticationMethod
            .because("there is no enhanced authentication; the password is a token"));
    }
    let password = connect.password.as_deref().filter(|password| !password.is_empty());
    let token =
        match password.map(|password| Token::new(String::from_utf8_lossy(password))).transpose() {
            // A device may have a password of its own built in, and this proxy asks for none.
            Err(_) if mqtt.gateway.config.server.gate.is_open() => None,
            token => token?,
        };
    Ok(Caller::new(mqtt.gateway.clone(), peer, token)?)
}

fn identify(
    mqtt: &Mqtt,
    caller: &Caller,
    connect: &Connect,
    version: ProtocolVersion,
) -> Result<Identity, Refusal> {
    let holder = HolderId::generate(&*mqtt.gateway.config.random);
    let client = match &*connect.client_id {
        "" => SubscriberId::new(format!("auto-{:016x}", mqtt.gateway.config.random.next_u64())),
        id if id.starts_with("$share/") => {
            return Err(Code::InvalidClientId.because("a client id cannot start with `$share/`"));
        }
        id => SubscriberId::new(id),
    };
    let user =
        connect.username.iter().flat_map(|name| " ".chars().chain(name.escape_debug().take(100)));
    let label = if version == ProtocolVersion::MQTT5 { "MQTT 5" } else { "MQTT 3.1.1" }
        .chars()
        .chain(user)
        .collect();
    Ok(Identity {
        topic: caller.mqtt_topic().map_or(Ok(mqtt.config.topic.clone()), Topic::new)?,
        client: client.map_err(|error| Code::InvalidClientId.because(error.message()))?,
        holder,
        label,
        is_lasting: connect.session_expiry_interval_secs > 0,
        has_will: connect.last_will.is_some(),
    })
}

/// Takes the client's session over, or makes it.
pub(crate) async fn accept(
    mqtt: &Mqtt,
    socket: &mut Socket,
    mut connect: Box<Connect>,
    version: ProtocolVersion,
    refusal: Option<Error>,
) -> Result<Accepted, Refusal> {
    if let Some(error) = refusal {
        mqtt.gateway.server.meters().refused(error.kind());
        return Err(error.into());
    }
    let caller = authenticate(mqtt, socket.peer, &connect)?;
    socket.connection.set_authenticated();
    let (identity, is_v5) =
        (identify(mqtt, &caller, &connect, version)?, version == ProtocolVersion::MQTT5);
    let mut open = identity.attach(SessionAttach::Open {
        is_clean: connect.clean_start,
        is_transient: !identity.is_lasting,
    });
    // Version 3.1.1 names no expiry, and so gets the hub's default.
    let expiry = expiry_of(connect.session_expiry_interval_secs);
    open.preferences.expiry = is_v5.then_some(expiry);
    if let Some(will) = connect.last_will.take() {
        let mut presence = Presence::default();
        presence.grace = Duration::from_secs(will.will_delay_interval_sec.unwrap_or(0).into());
        presence.will = Some(will_to_message(will)?);
        open.presence = Some(presence);
    }
    let open = Operation::Attach(Box::new(open));
    caller.check(&open)?;
    mqtt.leaving
        .join((identity.topic.clone(), identity.client.clone()), None)
        .in_turn(async {})
        .await;
    let (mut attachment, opened) = hub::attach(caller.clone(), open).await?;

    let window = connect.receive_max.map_or(MAX_WINDOW, |most| most.get().min(MAX_WINDOW));
    let mut output = Output::new(version);
    output.limit(&connect);
    let allowed = opened
        .session
        .as_ref()
        .and_then(|info| info.expiry)
        .filter(|allowed| identity.is_lasting && *allowed < expiry);
    let is_too_long = |most: &u16| is_v5 && !(1..=*most).contains(&connect.keep_alive);
    let answer = ConnectAck {
        session_present: !opened.created,
        session_expiry_interval_secs: allowed
            .map(|allowed| allowed.as_secs().try_into().unwrap_or(u32::MAX)),
        receive_max: RECEIVE_MAXIMUM,
        max_packet_size: Some(MAX_PACKET_BYTES as u32),
        assigned_client_id: connect.client_id.is_empty().then(|| identity.client.as_str().into()),
        topic_alias_max: MAX_ALIASES,
        server_keepalive_sec: mqtt.config.max_keep_alive_seconds.filter(is_too_long),
        ..ConnectAck::default()
    };
    let keep_alive =
        Duration::from_secs(answer.server_keepalive_sec.unwrap_or(connect.keep_alive).into());
    if !output.push(Packet::ConnectAck(Box::new(answer))) {
        return Err(
            Code::TooLarge.because("the CONNACK is larger than the client's maximum packet size")
        );
    }
    let unreadable = || {
        Code::Unspecified.because("the stored session cannot be read; connect with a clean start")
    };
    let mut session = Session::restore(identity, &opened, window, output).ok_or_else(unreadable)?;
    // The stored filters are stated before the client is accepted, since this token may not grant them.
    if session.needs_attach()
        && let Some(resume) = session.next_call()
    {
        let attached;
        (attachment, attached) = hub::attach(caller.clone(), resume).await?;
        session.handle_attached(Ok(&attached));
    }
    Ok(Accepted { session, caller, attachment, keep_alive, window })
}
