//! The command line, against a running node.
