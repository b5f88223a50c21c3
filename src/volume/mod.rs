//! `volume`.
