//! The list of sessions, through which the server reaches them.

use std::{cmp::Reverse, collections::HashMap, sync::Weak};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::messages::{ClientReport, Message, Query, Report, Sender};

/// Each session's user and sender, by the number of its stream.
#[derive(Default)]
pub struct SessionRegistry(pub(super) Mutex<HashMap<u64, (u32, Weak<Sender>)>>);

impl SessionRegistry {
    pub fn announce_change(&self) {
        let sessions = self.0.lock();
        sessions.values().filter_map(|(_, it)| it.upgrade()).for_each(|it| it.send(Message::FoldersChanged));
    }

    pub async fn clients(&self) -> Vec<ClientReport> {
        let sessions = Vec::from_iter(self.0.lock().values().cloned());
        let replies = sessions.iter().map(|(_, session)| ask(session, Message::DescribeClient));
        futures::future::join_all(replies).await.into_iter().flatten().collect()
    }

    pub async fn report(&self, query: Query) -> Report {
        let sessions = Vec::from_iter(self.0.lock().values().cloned());
        let mut all = Report::default();
        for (_, session) in sessions.iter().filter(|(uid, _)| query.uid.is_none_or(|wanted| wanted == *uid)) {
            let Some(report) = ask(session, |reply_to| Message::Report(query, reply_to)).await else {
                continue;
            };
            all.oldest.extend(report.oldest);
            all.oldest.sort_by_key(|it| Reverse(it.age_ns));
            all.oldest.truncate(query.limit);
            for (key, count) in report.backlog.counts {
                all.backlog.add(key, count, report.backlog.longest_idle_ns);
            }
        }
        all
    }
}

async fn ask<T>(session: &Weak<Sender>, message: impl FnOnce(oneshot::Sender<T>) -> Message) -> Option<T> {
    let (reply_to, reply) = oneshot::channel();
    // The sender is dropped at once. A session cannot drain while one exists, and overlapping questions would keep one alive.
    session.upgrade()?.send(message(reply_to));
    reply.await.ok()
}
