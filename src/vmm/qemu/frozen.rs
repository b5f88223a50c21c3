//! What the snapshots of format version 1 expect of this driver. A change here strands them.

use super::emulated_cpu;
use super::machine::FIRMWARE_ADDRESS;
use super::state::DeviceState;

#[test]
fn device_state_of_version_1_loads() {
    let firmware = vec![9; 65_536];
    let stored = [&firmware[..], b"QEVM\0\0\0\x03\x04devices"].concat();
    let state = DeviceState::decode(&zstd::encode_all(&stored[..], 1).unwrap()).unwrap();
    assert!(state.firmware == firmware);
    assert_eq!(FIRMWARE_ADDRESS, 0xffff_0000);
    assert_eq!(
        state.migration_stream(),
        b"QEVM\0\0\0\x03\x07\0\0\0\x07microvm\x04devices"
    );
}

#[test]
fn an_emulated_cpu_has_the_name_that_stored_fingerprints_give_it() {
    assert_eq!(emulated_cpu(2_499_998), "Westmere-v1,+rdrand at 2.5 GHz");
}
