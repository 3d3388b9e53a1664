//! Start-up and shutdown, the sockets, the gRPC service, reloading, metrics over HTTP, and systemd.

mod accept;
mod describe;
mod http;
mod jobs;
mod late;
mod listen;
mod listeners;
mod numa;
mod reload;
mod service;
mod stalls;
mod start;
mod systemd;

pub use start::{Launch, check, serve};
