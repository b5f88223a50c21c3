//! Numbers and byte strings, as every structure encodes them.

use super::object::Object;
use crate::store::StoreError;

/// What is wrong with bytes that do not follow the format.
#[derive(Debug)]
pub struct Malformed(pub &'static str);

impl Malformed {
    pub fn within(self, object: Object) -> StoreError {
        StoreError::Malformed {
            object,
            what: self.0,
        }
    }
}

/// Converts a size or position that the format's limits keep small.
pub fn narrow<T: TryFrom<U>, U>(value: U) -> T {
    T::try_from(value).unwrap_or_else(|_| unreachable!("the format bounds this value"))
}

/// Appends an unsigned LEB128 number.
pub fn put_number(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value.to_le_bytes()[0] | 0x80);
        value >>= 7;
    }
    out.push(value.to_le_bytes()[0]);
}

pub fn put_count(out: &mut Vec<u8>, count: usize) {
    put_number(out, count as u64);
}

pub fn put_blob(out: &mut Vec<u8>, bytes: &[u8]) {
    put_count(out, bytes.len());
    out.extend_from_slice(bytes);
}

/// The bytes that are still to be decoded.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    const ENDS_EARLY: Malformed = Malformed("a structure ends early");

    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(Self::ENDS_EARLY)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (array, rest) = self.0.split_first_chunk().ok_or(Self::ENDS_EARLY)?;
        self.0 = rest;
        Ok(*array)
    }

    pub fn byte(&mut self) -> Result<u8, Malformed> {
        let [byte, rest @ ..] = self.0 else {
            return Err(Self::ENDS_EARLY);
        };
        self.0 = rest;
        Ok(*byte)
    }

    pub fn number<T: TryFrom<u64>>(&mut self) -> Result<T, Malformed> {
        const TOO_LARGE: Malformed = Malformed("a number is too large");
        let (mut value, mut shift) = (0, 0);
        loop {
            let byte = self.byte()?;
            if shift == 63 && byte > 1 {
                return Err(TOO_LARGE);
            }
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return T::try_from(value).map_err(|_| TOO_LARGE);
            }
            shift += 7;
        }
    }

    pub fn blob(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.number()?;
        self.bytes(len)
    }

    /// A count, then that many elements.
    pub fn list<T, C: FromIterator<T>>(
        &mut self,
        mut element: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<C, Malformed> {
        (0..self.number::<usize>()?)
            .map(|_| element(self))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_survives_and_one_that_is_cut_or_too_large_is_refused() {
        for value in [0, 127, 128, 1 << 32, u64::MAX] {
            let mut bytes = Vec::new();
            put_number(&mut bytes, value);
            assert_eq!(Reader(&bytes).number::<u64>().unwrap(), value);
            assert_eq!(Reader(&bytes).number::<u32>().is_ok(), value < 1 << 32);
            assert!(Reader(&bytes[..bytes.len() - 1]).number::<u64>().is_err());
        }
        assert!(Reader(&[0xff; 20]).number::<u64>().is_err());
    }
}
