//! What the client commands share: connecting to a daemon, and choosing the device and route.

use std::{ffi::OsString, path::PathBuf};

use anyhow::Result;
use gpuferry_client::{Copier, Device, FileRef, Options, Route, Transfer, blocking::Client};

/// Where the daemon is, or how to start a private one.
pub struct Daemon {
    pub socket: Option<PathBuf>,
    pub own_command: Vec<OsString>,
}

impl Daemon {
    pub fn connect(&self) -> Result<Client> {
        Ok(Client::connect_with(self.options()?)?)
    }

    /// The client's options. Their `daemon_command` runs this same program, and is never empty.
    pub fn options(&self) -> Result<Options> {
        let mut options = self.socket.clone().map_or_else(Options::default, Options::at);
        options.daemon_command.clone_from(&self.own_command);
        if options.daemon_command.is_empty() {
            options.daemon_command.push(std::env::current_exe()?.into());
        }
        Ok(options)
    }
}

#[derive(clap::Args)]
pub struct Via {
    /// The memory to go through: host, a GPU's CUDA ordinal, or its UUID [default: the folder's
    /// device, else host]
    #[arg(long, value_name = "D")]
    device: Option<Device>,
    /// auto, staged or gds. The last two never fall back, and imply GPU 0 if no device is set
    #[arg(long, value_name = "R", default_value = "auto")]
    route: Route,
    /// Who copies to or from the GPU: auto, daemon or client. The last two imply GPU 0 if no device is set
    #[arg(long, value_name = "C", default_value = "auto")]
    copy: Copier,
}

impl Via {
    pub fn apply(&self, transfer: Transfer) -> Transfer {
        transfer.route(self.route).copy(self.copy)
    }

    /// The `--device`, or else the first of the files' default devices that suits the route.
    pub fn device(&self, client: &Client, files: &[&FileRef]) -> Result<Device> {
        if let Some(device) = self.device {
            return Ok(device);
        }
        // If only another of the host's daemons serves the folder, `place` discovers it.
        let known = |file| client.as_async().default_device(file);
        let default =
            |&file| known(file).or_else(|_| client.place(file, Device::Host).and_then(|_| known(file)));
        let defaults = files.iter().map(default).collect::<Result<Vec<_>, _>>()?;
        let mut defaults = defaults.into_iter().flatten();
        Ok(match (self.route, self.copy) {
            (Route::Auto, Copier::Auto) => defaults.next().unwrap_or(Device::Host),
            (Route::Host, Copier::Auto) => Device::Host,
            _ => defaults.find(|&device| device != Device::Host).unwrap_or(Device::Gpu(0)),
        })
    }
}
