//! Packs the agent for a boot.
