//! `thawbox serve`: wires a node together and runs it until it is told to stop.
