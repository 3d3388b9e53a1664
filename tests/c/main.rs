//! C and C++ programs, built as a user builds them and run against a real daemon. These tests are apart from
//! `tests/e2e`, which also runs on hosts that have no compiler.

#[macro_use]
#[path = "../e2e/support/mod.rs"]
#[allow(dead_code, unused_macros, reason = "these tests need only part of it")]
mod support;

mod api;
mod build;
mod grpc;
