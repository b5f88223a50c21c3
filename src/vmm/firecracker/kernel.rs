//! Takes the ELF kernel, which is all that Firecracker boots, out of a bzImage.

use std::io;

const ELF: &[u8] = b"\x7fELF";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const MOST_BYTES: usize = 256 << 20;

/// Offsets in the header of Linux's x86 boot protocol.
const SETUP_SECTORS: usize = 0x1f1;
const SIGNATURE: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

pub fn unpack(image: Vec<u8>) -> io::Result<Vec<u8>> {
    if image.starts_with(ELF) {
        return Ok(image);
    }
    let payload =
        payload(&image).ok_or_else(|| io::Error::other("it is neither ELF nor a bzImage"))?;
    if !payload.starts_with(ZSTD) {
        return Err(io::Error::other(
            "it is not compressed with zstd, as Debian's is",
        ));
    }
    zstd::bulk::decompress(payload, MOST_BYTES)
}

fn payload(image: &[u8]) -> Option<&[u8]> {
    let field = |at: usize| image.get(at..)?.first_chunk().copied();
    let number = |at| field(at).map(|bytes| u32::from_le_bytes(bytes) as usize);
    field(SIGNATURE).filter(|signature| signature == b"HdrS")?;
    let start = (usize::from(image[SETUP_SECTORS]) + 1) * 512 + number(PAYLOAD_OFFSET)?;
    // Its last four bytes hold its unpacked size.
    image
        .get(start..)?
        .get(..number(PAYLOAD_LENGTH)?.checked_sub(4)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bz_image(payload: &[u8]) -> Vec<u8> {
        let mut image = vec![0; 3 * 512 + 7];
        image[SETUP_SECTORS] = 2;
        image[SIGNATURE..][..4].copy_from_slice(b"HdrS");
        image[PAYLOAD_OFFSET] = 7;
        image[PAYLOAD_LENGTH] = u8::try_from(payload.len() + 4).unwrap();
        [&image, payload, b"size and more code"].concat()
    }

    #[test]
    fn the_kernel_comes_out_whether_or_not_it_was_packed() {
        let kernel = b"\x7fELF kernel";
        let packed = bz_image(&zstd::bulk::compress(kernel, 1).unwrap());
        assert_eq!(unpack(packed).unwrap(), kernel);
        assert_eq!(unpack(kernel.into()).unwrap(), kernel);
    }

    #[test]
    fn another_compression_or_a_cut_image_is_refused() {
        let error = unpack(bz_image(b"\xfd7zXZ")).unwrap_err();
        assert!(error.to_string().contains("zstd"));
        for length in [0, SIGNATURE + 4, 3 * 512] {
            assert!(unpack(bz_image(ZSTD)[..length].into()).is_err());
        }
    }
}
