//! The mock, through its raw driver. Capture's finer rules are tested by replaying `traces/`.

mod capture;
mod contexts;
mod faults;
mod gates;
mod graphs;
mod memory;
mod nodes;
mod rig;
mod schedule;
mod time;
mod user_code;
