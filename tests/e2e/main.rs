//! End-to-end tests: the shipped binary in its own process, real files, and whichever CUDA driver the
//! loader finds. `tests/run` supplies the double.

#[macro_use]
mod support;

mod client;
mod commands;
mod copy;
mod gpu;
mod model;
mod paths;
mod protocol;
mod serve;
mod transfers;
mod write_modes;
