//! Collectives and a sharded parameter server.
