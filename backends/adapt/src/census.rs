//! Counts a text's words, digits, signs and wide characters. Every prompt without a tokenizer is read here, so the
//! text is taken in blocks, with one bit for each byte, and no branch depends on a byte.

use wide::u8x16;

/// The letters of a word that usually make one token.
pub(crate) const WORD_LETTERS: usize = 5;
/// A longer run of letters is no word.
const LONGEST_WORD: usize = 24;
const LANES: usize = 16;
const BLOCK_BYTES: usize = 4 * LANES;

/// What a text consists of. Letters are ASCII's.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Census {
    /// Runs of letters.
    pub(crate) words: usize,
    /// The letters of each run after its first [`WORD_LETTERS`].
    pub(crate) later_letters: usize,
    /// All the letters of the runs that are too long for a word.
    pub(crate) letters_of_long_runs: usize,
    pub(crate) digits: usize,
    /// Every other ASCII character but the space.
    pub(crate) signs: usize,
    /// Runs of two spaces or more.
    pub(crate) runs_of_spaces: usize,
    /// The spaces of each run after its second.
    pub(crate) later_spaces: usize,
    /// The characters of two, three and four bytes.
    pub(crate) wide: [usize; 3],
}

impl Census {
    pub(crate) fn of(text: &str) -> Self {
        let mut census = Self::default();
        let mut letters = Runs::default();
        let mut spaces = Runs::default();
        let (blocks, rest) = text.as_bytes().as_chunks::<BLOCK_BYTES>();
        // This byte continues a character, so it is counted as nothing.
        let mut last = [0x80; BLOCK_BYTES];
        last[..rest.len()].copy_from_slice(rest);
        for block in blocks.iter().chain([&last]) {
            letters.push(within(block, b'a', b'z') | within(block, b'A', b'Z'));
            spaces.push(within(block, b' ', b' '));
            let digits = within(block, b'0', b'9');
            let ascii = within(block, 0, 0x7f);

            census.words += count(letters.beyond(0) & !letters.beyond(1));
            census.later_letters += count(letters.beyond(WORD_LETTERS));
            census.digits += count(digits);
            census.signs += count(ascii & !(letters.beyond(0) | spaces.beyond(0) | digits));
            census.runs_of_spaces += count(spaces.beyond(1) & !spaces.beyond(2));
            census.later_spaces += count(spaces.beyond(2));
            let too_long = letters.beyond(LONGEST_WORD);
            if too_long != 0 {
                let runs = count(too_long & !letters.beyond(LONGEST_WORD + 1));
                census.letters_of_long_runs += count(too_long) + runs * LONGEST_WORD;
            }
            if ascii != u64::MAX {
                for (sum, (first, last)) in
                    census.wide.iter_mut().zip([(0xc0, 0xdf), (0xe0, 0xef), (0xf0, 0xff)])
                {
                    *sum += count(within(block, first, last));
                }
            }
        }
        census
    }
}

/// Which bytes are of one kind, in a block and in the block before it.
#[derive(Default)]
struct Runs(u128);

impl Runs {
    fn push(&mut self, block: u64) {
        self.0 = u128::from(block) << BLOCK_BYTES | self.0 >> BLOCK_BYTES;
    }

    /// The block's bytes that come after the first `length` of their run.
    #[inline(always)]
    fn beyond(&self, length: usize) -> u64 {
        let mut bits = self.0;
        let mut checked = 0;
        while checked < length {
            let step = (checked + 1).min(length - checked);
            bits &= bits << step;
            checked += step;
        }
        (bits >> BLOCK_BYTES) as u64
    }
}

/// A bit for each byte from `first` to `last`.
#[inline(always)]
fn within(block: &[u8; BLOCK_BYTES], first: u8, last: u8) -> u64 {
    let mut bits = 0;
    for (index, lanes) in block.as_chunks::<LANES>().0.iter().enumerate() {
        let distance = u8x16::from_array(*lanes) - u8x16::splat(first);
        let is_within = distance.min(u8x16::splat(last - first)).simd_eq(distance);
        bits |= u64::from(is_within.to_bitmask()) << (index * LANES);
    }
    bits
}

fn count(bits: u64) -> usize {
    bits.count_ones() as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counts_are_those_of_reading_one_character_at_a_time() {
        let parts = ["a", "Zebra", "mmmmmmmmmmmmm", " ", "    ", "7", "\n", "{", "@", "ж", "火", "🚂"];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let text: String = (0..rng.usize(..80)).map(|_| parts[rng.usize(..parts.len())]).collect();
            let runs = |is_member: fn(char) -> bool| {
                Vec::from_iter(text.split(|c| !is_member(c)).map(str::len).filter(|length| *length > 0))
            };
            let letters = runs(|c| c.is_ascii_alphabetic());
            let spaces = runs(|c| c == ' ');
            let expected = Census {
                words: letters.len(),
                later_letters: letters.iter().map(|run| run.saturating_sub(WORD_LETTERS)).sum(),
                letters_of_long_runs: letters.iter().filter(|run| **run > LONGEST_WORD).sum(),
                digits: text.matches('7').count(),
                signs: text.matches(['\n', '{', '@']).count(),
                runs_of_spaces: spaces.iter().filter(|run| **run > 1).count(),
                later_spaces: spaces.iter().map(|run| run.saturating_sub(2)).sum(),
                wide: ['ж', '火', '🚂'].map(|c| text.matches(c).count()),
            };
            assert_eq!(Census::of(&text), expected, "{text:?}");
        }
    }
}
