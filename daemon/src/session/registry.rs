//! The list of sessions, through which the server reaches them.

use std::{collections::HashMap, sync::Weak};

use gpuferry_proto::Unfinished;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::messages::{Message, Query, Report, Sender};

/// The sessions, each with its user.
#[derive(Default)]
pub struct SessionRegistry(Mutex<HashMap<u64, (u32, Weak<Sender>)>>);

impl SessionRegistry {
    pub fn insert(&self, number: u64, uid: u32, sender: Weak<Sender>) {
        self.0.lock().insert(number, (uid, sender));
    }

    pub fn remove(&self, number: u64) {
        self.0.lock().remove(&number);
    }

    pub fn announce_change(&self) {
        let sessions = self.0.lock();
        sessions.values().filter_map(|(_, it)| it.upgrade()).for_each(|it| it.send(Message::Changed));
    }

    pub async fn report(&self, query: Query) -> Report {
        let is_wanted = |(uid, _): &&(u32, _)| query.uid.is_none_or(|own| own == *uid);
        let sessions: Vec<_> =
            self.0.lock().values().filter(is_wanted).map(|(_, sender)| sender.clone()).collect();
        let mut all = Report::default();
        for session in sessions {
            let (Some(session), (sender, reply)) = (session.upgrade(), oneshot::channel()) else { continue };
            session.send(Message::Report(query, sender));
            let Ok(report) = reply.await else { continue };
            all.oldest.extend(report.oldest);
            if all.oldest.len() > 2 * query.limit {
                keep_oldest(&mut all.oldest, query.limit);
            }
            for (key, count) in report.backlog.counts {
                *all.backlog.counts.entry(key).or_default() += count;
            }
            all.backlog.longest_idle_ns = all.backlog.longest_idle_ns.max(report.backlog.longest_idle_ns);
        }
        keep_oldest(&mut all.oldest, query.limit);
        all
    }
}

fn keep_oldest(list: &mut Vec<Unfinished>, limit: usize) {
    list.sort_by_key(|it| std::cmp::Reverse(it.age_ns));
    list.truncate(limit);
}
