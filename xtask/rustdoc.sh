#!/bin/sh
# rustdoc with the unstable options that docs.rs has. Set for all of Cargo, the variable would also
# change how dependencies are built.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
