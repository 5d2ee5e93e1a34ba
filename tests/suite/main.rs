//! Groups, collectives and the parameter server between real processes, on every link.

#[macro_use]
mod support;

mod across_namespaces;
mod agreement;
mod collectives;
#[cfg(feature = "cli")]
mod command_line;
#[cfg(feature = "cli")]
mod doctor;
mod elastic;
mod examples;
mod faults;
#[cfg(feature = "cuda")]
mod gpu;
mod join;
#[cfg(feature = "cli")]
mod launchers;
mod manual;
mod non_blocking;
mod requests;
mod sandboxes;
mod server;
mod settings;
mod shortages;
mod spread;
mod status;
mod steady_state;
mod strangers;
mod subgroups;
mod two_level;
