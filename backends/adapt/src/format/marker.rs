//! Markers: how to cut a run of them apart, and how to recognise one in text that is still arriving.
//!
//! Models keep to a marker's letters but not to its white space, so a pattern takes any between its parts.

use std::sync::LazyLock;

use regex::Regex;

/// The hole for a tool's name.
pub(crate) const NAME: &str = "{name}";
/// The hole for a call's id.
pub(crate) const ID: &str = "{id}";
/// The hole for a call's number.
pub(crate) const INDEX: &str = "{index}";
/// The hole for an argument's name.
pub(crate) const KEY: &str = "{key}";
/// The hole for the word that says what type a value has.
pub(crate) const TYPE: &str = "{type}";
/// The hole for a few characters that mean nothing, on one line.
pub(crate) const ANY: &str = "{any}";
const HOLES: [&str; 6] = [NAME, ID, INDEX, KEY, TYPE, ANY];

/// The most white space beside a marker that is taken for part of it.
pub(crate) const MAX_BLANKS: usize = 64;
/// The most bytes that fill a hole.
const MAX_HOLE: usize = 128;

/// Text in brackets, which is most often one token of the model's.
const TAG: &str =
    r"<[^<>\n]{1,100}>|\[/?[A-Za-z][\w ]{2,40}\]|«[^«»\n]+»|‹[^‹›\n]+›|⟦[^⟦⟧\n]+⟧|【[^【】\n]+】";

static ATOM: LazyLock<Regex> = LazyLock::new(|| {
    let holes = HOLES.map(regex::escape).join("|");
    let source = format!(r"(?s)(?<tag>{TAG})|(?<alone>{holes}|```|[\s{{}}\[\](),:])|.");
    Regex::new(&source).expect("the pattern is valid")
});

/// Cuts a run of markers into its smallest parts that mean something: tags, holes, blanks, brackets and words.
/// A word stays with the tags that it touches, as in `<|close|>call<|sep|>`.
pub(crate) fn units(text: &str) -> Vec<&str> {
    #[derive(Clone, Copy, PartialEq)]
    enum Kind {
        Tag,
        Alone,
        Letter,
    }
    let mut starts = Vec::new();
    let mut last = Kind::Alone;
    for atom in ATOM.captures_iter(text) {
        let kind = match (atom.name("tag"), atom.name("alone")) {
            (Some(_), _) => Kind::Tag,
            (_, Some(_)) => Kind::Alone,
            _ => Kind::Letter,
        };
        if last == Kind::Alone || kind == Kind::Alone || (last, kind) == (Kind::Tag, Kind::Tag) {
            starts.push(atom.get_match().start());
        }
        last = kind;
    }
    starts.push(text.len());
    starts.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect()
}

pub(crate) fn has_tag(text: &str) -> bool {
    ATOM.captures_iter(text).any(|atom| atom.name("tag").is_some())
}

/// The units of `text` that have a tag.
pub(crate) fn tags(text: &str) -> impl Iterator<Item = &str> {
    units(text).into_iter().filter(|unit| has_tag(unit))
}

pub(crate) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte)
}

/// The text ended before a question about it could be answered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Incomplete;

/// Text that has arrived so far.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub(crate) text: &'a str,
    /// No more will come, so nothing is [`Incomplete`].
    pub(crate) is_final: bool,
}

impl<'a> Input<'a> {
    pub(crate) fn after(self, bytes: usize) -> Self {
        Self { text: &self.text[bytes..], ..self }
    }

    pub(crate) fn starts_with(self, prefix: &str) -> Result<bool, Incomplete> {
        if self.text.len() < prefix.len() && !self.is_final && prefix.starts_with(self.text) {
            return Err(Incomplete);
        }
        Ok(self.text.starts_with(prefix))
    }

    /// The length of the run of bytes at the start that `belongs` accepts, up to `most`.
    pub(crate) fn run(self, most: usize, belongs: impl Fn(u8) -> bool) -> Result<usize, Incomplete> {
        let length = self.text.bytes().take(most).take_while(|byte| belongs(*byte)).count();
        if length == self.text.len() && !self.is_final {
            return Err(Incomplete);
        }
        Ok(self.text.floor_char_boundary(length))
    }

    pub(crate) fn after_blanks(self) -> Result<Self, Incomplete> {
        Ok(self.after(self.run(MAX_BLANKS, |byte| byte.is_ascii_whitespace())?))
    }

    /// Whether the reply has nothing more but white space.
    pub(crate) fn is_over(self) -> Result<bool, Incomplete> {
        Ok(self.after_blanks()?.text.is_empty())
    }
}

/// A marker, compiled for matching.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Pattern(Vec<Piece>);

#[derive(Clone, Debug, PartialEq)]
enum Piece {
    Text(String),
    Blanks,
    Name,
    Key,
    /// An id, an index or a type.
    Word,
    /// It does not reach past this text, which is the last of its marker.
    Any(String),
    /// What follows must be there, but is no part of the match.
    Lookahead,
}

/// Where a pattern matched, and what stood in its holes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Match<'a> {
    pub(crate) length: usize,
    /// The tool's name, or the argument's.
    pub(crate) name: &'a str,
    pub(crate) word: &'a str,
}

impl Pattern {
    pub(crate) fn new(marker: &str) -> Self {
        static PART: LazyLock<Regex> = LazyLock::new(|| {
            let holes = HOLES.map(regex::escape).join("|");
            Regex::new(&format!(r"{holes}|\s+|<[^<>\s{{]+>|\{{|<?[^\s{{<]+|<")).expect("the pattern is valid")
        });
        let mut pieces = Vec::new();
        for unit in units(marker.trim()) {
            if !pieces.is_empty() {
                pieces.push(Piece::Blanks);
            }
            pieces.extend(PART.find_iter(unit).map(|part| match part.as_str() {
                NAME => Piece::Name,
                KEY => Piece::Key,
                ID | INDEX | TYPE => Piece::Word,
                ANY => Piece::Any(String::new()),
                text if text.trim().is_empty() => Piece::Blanks,
                text => Piece::Text(text.into()),
            }));
        }
        pieces.dedup_by(|next, last| *next == Piece::Blanks && *last == Piece::Blanks);
        if let Some(Piece::Text(last)) = pieces.last().cloned() {
            for piece in &mut pieces {
                if let Piece::Any(limit) = piece {
                    limit.clone_from(&last);
                }
            }
        }
        Self(pieces)
    }

    /// The same, but only where `next` follows.
    pub(crate) fn before(mut self, next: &str) -> Self {
        self.0.extend([Piece::Lookahead, Piece::Blanks]);
        self.0.extend(Self::new(next).0);
        self
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` if it starts with a hole.
    pub(crate) fn first_byte(&self) -> Option<u8> {
        match self.0.first()? {
            Piece::Text(text) => text.bytes().next(),
            _ => None,
        }
    }

    /// Matches at the start of `input`. An answer never changes when more text arrives.
    pub(crate) fn find<'a>(&self, input: Input<'a>) -> Result<Option<Match<'a>>, Incomplete> {
        if self.is_empty() { Ok(None) } else { match_pieces(&self.0, input, 0) }
    }

    /// The text after a match at the start of `input`.
    pub(crate) fn skip<'a>(&self, input: Input<'a>) -> Result<Option<Input<'a>>, Incomplete> {
        Ok(self.find(input)?.map(|found| input.after(found.length)))
    }
}

/// The match of the first of `patterns` that has one at the start of `input`.
pub(crate) fn find_any<'a>(patterns: &[Pattern], input: Input<'a>) -> Result<Option<Match<'a>>, Incomplete> {
    patterns.iter().find_map(|pattern| pattern.find(input).transpose()).transpose()
}

fn match_pieces<'a>(pieces: &[Piece], input: Input<'a>, at: usize) -> Result<Option<Match<'a>>, Incomplete> {
    let Some((piece, later)) = pieces.split_first() else {
        return Ok(Some(Match { length: at, ..Match::default() }));
    };
    let rest = input.after(at);
    let after = |length: usize| match_pieces(later, input, at + length);
    match piece {
        Piece::Text(text) if rest.starts_with(text)? => after(text.len()),
        Piece::Text(_) => Ok(None),
        Piece::Blanks => after(rest.run(MAX_BLANKS, |byte| byte.is_ascii_whitespace())?),
        Piece::Lookahead => Ok(after(0)?.map(|_| Match { length: at, ..Match::default() })),
        Piece::Name | Piece::Word => {
            let longest = rest.run(MAX_HOLE, is_name_byte)?;
            // What follows may start with a name's punctuation, as `:0` does.
            let may_end =
                |length: &usize| *length == longest || b".:/".contains(&rest.text.as_bytes()[*length]);
            for length in (1..=longest).rev().filter(may_end) {
                if let Some(found) = after(length)? {
                    let text = &rest.text[..length];
                    let is_name = *piece == Piece::Name;
                    return Ok(Some(if is_name {
                        Match { name: text, ..found }
                    } else {
                        Match { word: text, ..found }
                    }));
                }
            }
            Ok(None)
        }
        Piece::Key => {
            for (at, c) in rest.text.char_indices() {
                if at >= MAX_HOLE || "<>\n".contains(c) || (at == 0 && c == '/') {
                    return Ok(None);
                }
                let length = at + c.len_utf8();
                if let Some(found) = after(length)? {
                    return Ok(Some(Match {
                        name: rest.text[..length].trim_matches([' ', '"', '\'']),
                        ..found
                    }));
                }
            }
            if rest.is_final { Ok(None) } else { Err(Incomplete) }
        }
        Piece::Any(limit) => {
            for length in (0..=rest.text.len().min(MAX_HOLE)).filter(|at| rest.text.is_char_boundary(*at)) {
                if let Some(found) = after(length)? {
                    return Ok(Some(found));
                }
                if rest.after(length).starts_with("\n")? || rest.after(length).starts_with(limit)? {
                    break;
                }
            }
            Ok(None)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_stays_with_its_tags_and_two_tags_are_two_units() {
        assert_eq!(
            units("}\n<|end|>call<|sep|><a=b c>{name}[ARGS]"),
            ["}", "\n", "<|end|>call<|sep|>", "<a=b c>", "{name}", "[ARGS]"]
        );
    }

    #[test]
    fn a_pattern_fills_its_holes_and_waits_for_the_rest() {
        let pattern = Pattern::new("<a>fn.{name}:{index}\n<b>");
        let find = |text| {
            pattern.find(Input { text, is_final: false }).map(|found| found.map(|it| (it.name, it.length)))
        };
        assert_eq!(find("<a>fn.x:y:12 <b>{"), Ok(Some(("x:y", 16))));
        assert_eq!(find("<a>fn.x:1<"), Err(Incomplete));
        assert_eq!(find("<a>fn.x <b>"), Ok(None));
    }
}
