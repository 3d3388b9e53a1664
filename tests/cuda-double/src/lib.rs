//! A strict double of `libcuda.so.1`, `libcufile.so.0` and `libnvidia-ml.so.1`, in one library that
//! `with-gpus` links under all three names. README.md lists its rules and settings.
//!
//! Every exported function is `unsafe` on the terms of the NVIDIA call of the same name: the pointers
//! that a caller passes must be valid as that call's documentation demands.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod abi;
mod addresses;
mod allocate;
mod backing;
mod capture;
mod chunk;
mod clock;
mod codes;
mod context;
mod context_wide;
mod copy;
mod cufile;
mod device;
mod error_names;
mod event;
mod exporting;
mod faults;
mod ipc;
mod ipc_socket;
mod log;
mod mapping;
mod memory;
mod nvml;
mod pin;
mod pointer;
mod settings;
mod stream;
mod stream_calls;
mod timeline;
mod transfer;
mod vmm;

use abi::{In, Out, Outcome, require, violation};
use codes::Code;
use exporting::{export, ungated};
