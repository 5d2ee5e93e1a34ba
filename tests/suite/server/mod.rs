//! The parameter server, against one process that holds the whole model.

mod building;
mod checkpoints;
mod folders;
mod footprint;
mod gradients;
pub mod model;
pub mod models;
mod publishing;
mod refusals;
mod slowness;
mod steps;
mod torch;
mod training;
