//! The double's own rules. A rule that it stopped enforcing would let the product's tests pass unearned.
//!
//! Each test runs in a process of its own, since several end it and all share the driver's state.
// Every call here is into the double, with pointers to locals or to memory that is the point of the test.
#![allow(clippy::undocumented_unsafe_blocks)]

#[path = "../../../e2e/support/skip.rs"]
mod skip;

mod capture;
mod child;
mod copies;
mod costs;
mod cufile;
mod driver;
mod faults;
mod ipc;
mod memory;
mod ordering;
mod startup;
mod vmm;
