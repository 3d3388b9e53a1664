//! Opens files, and passes each transfer on: to `shared` if it is a read that may be shared or cached, and
//! otherwise to the router.

use std::sync::Arc;

use parking_lot::RwLock;

use super::{file::FileOnDrive, folders::Folders, router::Router, shared::SharedReads};
use crate::base::{Config, Result};
use crate::drive::Drives;
use crate::engine::Copiers;
use crate::resource::{Caller, Label, Purpose, Source, files};
use crate::transfer::{Request, Ticket};

pub struct Dispatcher {
    pub drives: Arc<Drives>,
    pub shared: SharedReads,
    folders: RwLock<Arc<Folders>>,
    router: Router,
}

impl Dispatcher {
    pub fn new(config: &Config, drives: Arc<Drives>, folders: Folders, copiers: Arc<Copiers>) -> Self {
        let router = Router { drives: drives.clone(), copiers };
        Self {
            drives,
            shared: SharedReads::new(config, router.clone()),
            folders: Arc::new(folders).into(),
            router,
        }
    }

    pub fn folders(&self) -> Arc<Folders> {
        self.folders.read().clone()
    }

    pub fn set_folders(&self, folders: Folders) {
        *self.folders.write() = folders.into();
    }

    /// Opens a file as the caller, and starts its drive if that is not running. This blocks.
    pub fn open(
        &self,
        source: Source,
        label: Arc<Label>,
        purpose: Purpose,
        caller: Arc<Caller>,
    ) -> Result<FileOnDrive> {
        let named = if let Source::Folder(folder) = &source { Some(folder.clone()) } else { None };
        let mut file = files::open(source, label, purpose, caller)?;
        match named {
            _ if self.shared.cache().is_empty() => {}
            Some(folder) => file.look_up_in(&folder),
            None => {
                for served in self.folders().iter().filter_map(|listed| listed.served.as_ref().ok()) {
                    file.look_up_in(&served.folder);
                }
            }
        }
        let drive = self.drives.of(file.state.filesystem, file.filesystem_kind)?;
        let opened = FileOnDrive::new(file, drive);
        if purpose.as_handle {
            self.shared.prepare(&opened);
        }
        Ok(opened)
    }

    /// This never blocks.
    pub fn start(&self, request: Request, opened: FileOnDrive, ticket: Ticket) {
        match self.shared.takes(&request, &opened, &ticket.tracker) {
            true => self.shared.start(request, opened, ticket),
            false => self.router.start(request, opened, ticket),
        }
    }
}
