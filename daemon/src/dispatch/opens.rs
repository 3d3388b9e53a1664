//! Opening the files of a batch of transfers. Transfers that name the same path share one open.

use std::{collections::HashMap, sync::Arc};

use gpuferry_proto::{Priority, WriteMode};

use super::dispatcher::Dispatcher;
use crate::base::Workers;
use crate::resource::{Caller, Label, Purpose, Source};
use crate::transfer::{Request, Ticket, cancelled};

/// A file that is not open yet.
pub struct Location {
    pub source: Source,
    pub label: Arc<Label>,
    /// The pool that opens it.
    pub workers: Workers,
}

/// The files that one batch needs opened, each with the transfers that wait for it.
#[derive(Default)]
pub struct Opens {
    opens: Vec<Open>,
    by_path: HashMap<(Arc<Label>, Purpose), usize>,
}

struct Open {
    location: Location,
    purpose: Purpose,
    waiting: Vec<(Request, Ticket)>,
}

impl Opens {
    pub fn add(&mut self, location: Location, purpose: Purpose, request: Request, ticket: Ticket) {
        let (Location { source, label, .. }, mut index) = (&location, self.opens.len());
        if matches!(source, Source::Folder(_)) && purpose.write != Some(WriteMode::Atomic) {
            index = *self.by_path.entry((label.clone(), purpose)).or_insert(index);
        }
        if index == self.opens.len() {
            self.opens.push(Open { location, purpose, waiting: Vec::new() });
        }
        self.opens[index].waiting.push((request, ticket));
    }

    /// Opens each file on its pool, and starts its transfers from there.
    pub fn start(self, dispatcher: &Arc<Dispatcher>, caller: &Arc<Caller>) {
        for Open { location: Location { source, label, workers }, purpose, waiting } in self.opens {
            let (dispatcher, caller) = (dispatcher.clone(), caller.clone());
            let is_urgent = waiting.iter().any(|(request, _)| request.owner.priority == Priority::Urgent);
            workers.queue(is_urgent, move || {
                let wanted = waiting.iter().any(|(_, ticket)| !ticket.tracker.is_cancelled());
                let file =
                    if wanted { dispatcher.open(source, label, purpose, caller) } else { Err(cancelled()) };
                // `repeat_n` moves `file` into the last transfer, so the file closes when the transfers end.
                for (file, (request, ticket)) in std::iter::repeat_n(file, waiting.len()).zip(waiting) {
                    match file {
                        Ok(file) => dispatcher.start(request, file, ticket),
                        Err(error) => ticket.refuse(error),
                    }
                }
            });
        }
    }
}
