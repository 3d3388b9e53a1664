//! `libgpuferry.so`: the Rust client for C and C++.
//!
//! `gpuferry.h` documents each exported function. It also states what callers must keep to, which is the
//! safety contract of those functions: every pointer is NULL or valid, and no handle is used once it is freed.

mod abi;
mod arguments;
mod batch;
mod buffer;
mod client;
mod completion;
mod error;
mod file;
mod handle;
mod logging;
#[cfg(test)]
mod tests;
mod transfer;
mod wait;
