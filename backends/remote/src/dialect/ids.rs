//! Writes a prompt's token ids as JSON. An agent's prompt has tens of thousands, and a general writer of numbers would
//! take longer over them than all the rest of its request takes.

use std::io::Write;

/// Below this, an id and its comma fit in eight bytes.
const SHORT_IDS: u32 = 10_000_000;

/// The four digits of each number, as values and not as characters.
static DIGITS: [u32; 10_000] = {
    let mut table = [0; 10_000];
    let mut number = 0;
    while number < 10_000 {
        let digits = [number / 1000, number / 100 % 10, number / 10 % 10, number % 10];
        table[number as usize] = digits[0] | digits[1] << 8 | digits[2] << 16 | digits[3] << 24;
        number += 1;
    }
    table
};

pub(super) fn write_ids(ids: &[u32], json: &mut Vec<u8>) {
    if ids.iter().max().is_none_or(|highest| *highest >= SHORT_IDS) {
        let _ = write!(json, "{ids:?}");
        return;
    }
    json.push(b'[');
    let mut end = json.len();
    json.resize(end + 8 * ids.len(), 0);
    for id in ids {
        let eight_digits =
            u64::from(DIGITS[*id as usize / 10_000]) | u64::from(DIGITS[*id as usize % 10_000]) << 32;
        let seven_digits = eight_digits >> 8;
        let leading_zeros = (seven_digits | 1 << 48).trailing_zeros() as usize / 8;
        let text = (seven_digits | u64::from_le_bytes(*b"0000000,")) >> (8 * leading_zeros);
        json[end..end + 8].copy_from_slice(&text.to_le_bytes());
        end += 8 - leading_zeros;
    }
    json.truncate(end - 1);
    json.push(b']');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_ids_are_read_back() {
        let mut rng = fastrand::Rng::with_seed(1);
        let edges = (0..10).flat_map(|digits| [10_u32.pow(digits) - 1, 10_u32.pow(digits)]);
        let random =
            (0..2000).map(|_| Vec::from_iter((0..rng.usize(..5)).map(|_| rng.u32(..) >> rng.u32(7..32))));
        for ids in edges.map(|id| vec![id]).chain(random) {
            let mut json = b" ".to_vec();
            write_ids(&ids, &mut json);
            assert_eq!(serde_json::from_slice::<Vec<u32>>(&json).unwrap(), ids);
        }
    }
}
