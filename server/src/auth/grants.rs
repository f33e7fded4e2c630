//! Which operations a token allows. It does no I/O.

use owlpost_protocol::{
    Ack, Attach, Error, ErrorKind, Filter, Mode, Operation, Presence, Settle, SubscriberId, Topic,
    Unsubscribe,
    admin::{AdminReply, AdminRequest, ProcedureInfo, ProcedureRequest, Task, TopicRequest},
    session::{SessionAttach, group_filter},
};
use serde::{Deserialize, Serialize};

use super::grants_json::{GrantsJson, Subjects};

/// What a token's bearer may do. In each pattern, `*` stands for any text.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(from = "GrantsJson", into = "GrantsJson")]
#[non_exhaustive]
pub struct Grants {
    /// The topics to publish to.
    pub publish: Vec<String>,
    /// The topics in which to publish only some subjects.
    pub publish_subjects: Vec<PublishGrant>,
    /// The topics to read, and their subscriptions to hold.
    pub subscribe: Vec<SubscribeGrant>,
    /// The topics to administer. Calls about the whole deployment need `*`.
    pub admin: Vec<String>,
    /// The topic that the bearer's MQTT connections use, in place of the proxy's. It grants nothing by itself.
    pub mqtt_topic: Option<String>,
}

/// Allows publishing some subjects in some topics.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PublishGrant {
    topic: String,
    subjects: Subjects,
}

impl PublishGrant {
    /// Allows the messages that one of `subjects` matches.
    pub fn new(topic: impl Into<String>, subjects: Vec<Filter>) -> Self {
        Self { topic: topic.into(), subjects: Subjects(subjects) }
    }
}

/// Allows reading some topics, and holding, acknowledging and deleting some of their subscriptions.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SubscribeGrant {
    topic: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    subjects: Option<Subjects>,
}

impl SubscribeGrant {
    /// Without a pattern of subscriber ids, it allows only readers.
    pub fn new(topic: impl Into<String>, id: Option<String>) -> Self {
        Self { topic: topic.into(), id, subjects: None }
    }

    /// Allows only the filters that one of `subjects` covers: it must match all that they can.
    #[must_use]
    pub fn with_subjects(self, subjects: Vec<Filter>) -> Self {
        Self { subjects: Some(Subjects(subjects)), ..self }
    }

    fn names(&self, subscriber: &SubscriberId) -> bool {
        self.id.as_ref().is_some_and(|id| matches(id, subscriber.as_str()))
    }
}

impl Grants {
    pub(super) fn check(&self, operation: &Operation) -> Result<(), Error> {
        match operation {
            Operation::Ping => Ok(()),
            Operation::Publish(publish) => match &publish.session {
                Some(write) if !self.may_hold(&publish.topic, &write.subscriber) => {
                    deny(&format!("the subscription {:?}", write.subscriber))
                }
                _ => self.check_publish(
                    &publish.topic,
                    publish.records.each().map(|record| record.subject),
                ),
            },
            Operation::Read(read) if any(&self.admin, &read.topic) => Ok(()),
            Operation::Read(read) => {
                check_filters(self.on(&read.topic).collect(), &read.filters, "reading this topic")
            }
            Operation::Attach(attach) if attach.mode == Mode::Admin => {
                if any(&self.admin, &attach.topic) { Ok(()) } else { deny("admin on this topic") }
            }
            Operation::Attach(attach) if attach.mode == Mode::Shared => {
                self.check_worker(&attach.topic, &attach.subscriber)
            }
            Operation::Attach(attach) => self.check_attach(attach),
            Operation::Ack(Ack { topic, subscriber, .. })
            | Operation::Unsubscribe(Unsubscribe { topic, subscriber, .. }) => {
                if self.may_hold(topic, subscriber) || any(&self.admin, topic) {
                    return Ok(());
                }
                deny(&format!("the subscription {subscriber:?}"))
            }
            Operation::Settle(Settle { topic, subscriber, .. }) => {
                self.check_worker(topic, subscriber)
            }
            Operation::Admin(request) if self.may_administer(request) => Ok(()),
            Operation::Admin(_) => deny("this admin call"),
            _ => deny("this operation"),
        }
    }

    /// A procedure is asked for by its id, so only the answer shows whose topic it is about.
    pub(crate) fn check_answer(&self, reply: &AdminReply) -> Result<(), Error> {
        let is_visible = |procedure: &ProcedureInfo| match &procedure.topic {
            Some(topic) => self.admin.iter().any(|pattern| matches(pattern, topic)),
            None => self.covers_all_from(""),
        };
        if reply.procedures.iter().all(is_visible) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Forbidden, "the token does not grant this procedure"))
    }

    fn covers_all_from(&self, prefix: &str) -> bool {
        self.admin.iter().any(|pattern| pattern.ends_with('*') && matches(pattern, prefix))
    }

    pub(super) fn is_admin_of(&self, topic: &Topic) -> bool {
        any(&self.admin, topic)
    }

    fn on(&self, topic: &Topic) -> impl Iterator<Item = &SubscribeGrant> {
        self.subscribe.iter().filter(move |grant| matches(&grant.topic, topic.as_str()))
    }

    fn may_hold(&self, topic: &Topic, subscriber: &SubscriberId) -> bool {
        self.on(topic).any(|grant| grant.names(subscriber))
    }

    /// A worker's filters are those of all workers, and another can widen them. So they cannot keep it to some subjects.
    /// Only a group's filter is fixed, by its name.
    fn check_worker(&self, topic: &Topic, subscriber: &SubscriberId) -> Result<(), Error> {
        if let Some(filter) = group_filter(subscriber) {
            return self.check_holder(topic, subscriber, &[filter]);
        }
        match self.on(topic).any(|grant| grant.names(subscriber) && grant.subjects.is_none()) {
            true => Ok(()),
            false if self.may_hold(topic, subscriber) => {
                deny("every subject, which a worker of a shared subscription needs")
            }
            false => deny(&format!("the subscription {subscriber:?}")),
        }
    }

    fn check_publish<'a>(
        &self,
        topic: &Topic,
        mut subjects: impl Iterator<Item = Option<&'a [u8]>>,
    ) -> Result<(), Error> {
        if any(&self.publish, topic) {
            return Ok(());
        }
        let on_topic =
            self.publish_subjects.iter().filter(|grant| matches(&grant.topic, topic.as_str()));
        let granted: Vec<_> = on_topic.flat_map(|grant| &grant.subjects.0).collect();
        match subjects.find(|subject| !granted.iter().any(|filter| filter.matches_bytes(*subject)))
        {
            None => Ok(()),
            Some(_) if granted.is_empty() => deny("publishing to this topic"),
            Some(None) => deny("publishing without a subject"),
            Some(Some(subject)) => {
                deny(&format!("publishing the subject {:.512?}", String::from_utf8_lossy(subject)))
            }
        }
    }

    fn check_holder(
        &self,
        topic: &Topic,
        subscriber: &SubscriberId,
        filters: &[Filter],
    ) -> Result<(), Error> {
        let grants = self.on(topic).filter(|grant| grant.names(subscriber)).collect();
        check_filters(grants, filters, &format!("the subscription {subscriber:?}"))
    }

    /// An attach without filters would get whatever the stored ones match, so it needs a grant of all subjects. A
    /// session's gets nothing.
    fn check_attach(
        &self,
        Attach { topic, subscriber, filters, presence, session, .. }: &Attach,
    ) -> Result<(), Error> {
        if session.is_none() || !filters.is_empty() || !self.may_hold(topic, subscriber) {
            self.check_holder(topic, subscriber, filters)?;
        }
        if let Some(SessionAttach::Resume(_, groups)) = session {
            groups.iter().try_for_each(|group| self.check_worker(topic, group))?;
        }
        // The owner publishes these in the holder's name.
        self.check_publish(
            topic,
            presence
                .iter()
                .flat_map(Presence::messages)
                .map(|message| message.subject().map(str::as_bytes)),
        )
    }

    fn may_administer(&self, request: &AdminRequest) -> bool {
        use ProcedureRequest::{Get, Submit};

        match request {
            // What is restored passes no limit, and can raise the epochs of the whole store.
            AdminRequest::Topic(_, TopicRequest::Import(_) | TopicRequest::AbandonImport(_)) => {
                self.covers_all_from("")
            }
            AdminRequest::Quotas(prefix) => self.covers_all_from(prefix),
            AdminRequest::Topic(topic, _)
            | AdminRequest::Procedure(Submit(Task::Move(topic, _) | Task::Delete(topic), _)) => {
                any(&self.admin, topic)
            }
            AdminRequest::Topics(page) => self.covers_all_from(&page.prefix),
            // Whoever can start a procedure must be able to wait for it. Its answer is checked too.
            AdminRequest::Procedure(Get(_)) => !self.admin.is_empty(),
            _ => self.covers_all_from(""),
        }
    }
}

fn deny(what: &str) -> Result<(), Error> {
    Err(Error::new(ErrorKind::Forbidden, format!("the token does not grant {what}")))
}

/// `grants` are those that allow `what`, for their subjects.
fn check_filters(
    grants: Vec<&SubscribeGrant>,
    filters: &[Filter],
    what: &str,
) -> Result<(), Error> {
    let granted =
        || grants.iter().flat_map(|grant| &grant.subjects).flat_map(|subjects| &subjects.0);
    if grants.is_empty() {
        deny(what)
    } else if grants.iter().any(|grant| grant.subjects.is_none())
        || granted().any(Filter::matches_all)
    {
        Ok(())
    } else if filters.is_empty() {
        deny(&format!("{what} without a filter"))
    } else {
        let uncovered = filters.iter().find(|filter| !granted().any(|wider| wider.covers(filter)));
        uncovered
            .map_or(Ok(()), |filter| deny(&format!("all that the filter {filter:?} can match")))
    }
}

fn any(patterns: &[String], topic: &Topic) -> bool {
    patterns.iter().any(|pattern| matches(pattern, topic.as_str()))
}

/// Whether `pattern`, in which `*` stands for any text, matches all of `name`.
#[doc(hidden)]
pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    let after = |name, part| str::split_once(name, part).map(|(_, after)| after);
    between.and_then(|name| middle.split('*').try_fold(name, after)).is_some()
}

#[cfg(test)]
mod tests {
    use owlpost_protocol::admin::Page;

    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_is_special() {
        let hits = [("*", ""), ("a", "a"), ("a/*", "a/b/c"), ("*.eu", "x.eu"), ("a*b*c", "abc")];
        let misses =
            [("a", "ab"), ("a/*", "a"), ("a*a", "a"), ("a.b", "axb"), ("", "a"), ("*b*c*", "cb")];
        assert!(hits.iter().all(|(pattern, name)| matches(pattern, name)));
        assert!(!misses.iter().any(|(pattern, name)| matches(pattern, name)));
    }

    #[test]
    fn an_administrator_of_some_topics_sees_no_others_and_cannot_touch_hubs() {
        let grants = Grants { admin: vec!["shop/*".into(), "a".into()], ..Grants::default() };
        let submit = |task| AdminRequest::Procedure(ProcedureRequest::Submit(task, String::new()));
        let delete = |topic: &str| submit(Task::Delete(topic.parse().unwrap()));
        let list = |prefix| AdminRequest::Topics(Page::prefix(prefix));
        for allowed in [list("shop/"), list("shop/eu"), delete("shop/x"), delete("a")] {
            assert!(grants.may_administer(&allowed), "{allowed:?}");
        }
        let whole = [AdminRequest::Hubs, submit(Task::Rebalance), submit(Task::Drain("h".into()))];
        for refused in [list(""), list("shop"), list("a"), delete("ab")].into_iter().chain(whole) {
            assert!(!grants.may_administer(&refused), "{refused:?}");
        }
    }
}
