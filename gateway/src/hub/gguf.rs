//! Chooses among GGUF files, which mostly hold one model at several precisions.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// Without a tag, the first of these that there is.
const PREFERRED: [&str; 3] = ["Q4_K_M", "Q4_0", "Q8_0"];
const PREFERRED_PROJECTORS: [&str; 3] = ["BF16", "F16", "F32"];
const PREFERRED_HEADS: [&str; 3] = ["Q8_0", "Q4_K_M", "Q4_0"];
const SEPARATORS: [char; 3] = ['-', '.', '_'];

/// A file's name without its extension or the number of its part, and how many parts there are.
fn stem(file: &str) -> Option<(&str, Option<u16>)> {
    let (stem, _) = file.rsplit_once('.').filter(|(_, extension)| extension.eq_ignore_ascii_case("gguf"))?;
    let split = stem.rsplit_once("-of-").and_then(|(rest, count)| {
        let (stem, number) = rest.rsplit_once('-')?;
        if number.len() != 5 || count.len() != 5 || number.parse::<u16>().is_err() {
            return None;
        }
        Some((stem, Some(count.parse().ok().filter(|count| *count > 0)?)))
    });
    split.or(Some((stem, None)))
}

/// What a model in that file is served as.
pub fn name_of_file(file: &str) -> &str {
    stem(file).map_or(file, |(stem, _)| stem)
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A GGUF file that goes with a model, and is none.
#[derive(Clone, Copy)]
pub enum Sidecar {
    /// The vision tower.
    Projector,
    DraftHead,
}

impl Sidecar {
    fn is(self, file: &str) -> bool {
        let name = base_name(file).to_lowercase();
        stem(file).is_some()
            && match self {
                Self::Projector => name.contains("mmproj"),
                Self::DraftHead => name.starts_with("mtp-"),
            }
    }

    /// Of several, a tower is the one whose type runs fastest with no loss. A head is read for each guess, so it is a
    /// smaller one.
    pub(super) fn among(self, files: &[String]) -> Option<&String> {
        let preferred = match self {
            Self::Projector => PREFERRED_PROJECTORS,
            Self::DraftHead => PREFERRED_HEADS,
        };
        let rank = |file: &&String| {
            let rank =
                preferred.iter().position(|kind| stem(file).is_some_and(|(stem, _)| mentions(stem, kind)));
            (rank.unwrap_or(preferred.len()), (*file).clone())
        };
        files.iter().filter(|file| self.is(file)).min_by_key(rank)
    }
}

/// By stem: any one file of each model.
fn models(files: &[String]) -> BTreeMap<&str, &str> {
    // These go with a model, and are none.
    let is_model = |file: &&String| {
        let name = base_name(file).to_lowercase();
        !Sidecar::Projector.is(file)
            && !Sidecar::DraftHead.is(file)
            && !name.starts_with("imatrix")
            && !name.ends_with("imatrix.gguf")
    };
    files.iter().filter(is_model).filter_map(|file| Some((stem(file)?.0, file.as_str()))).collect()
}

pub(super) fn has_model(files: &[String]) -> bool {
    !models(files).is_empty()
}

/// Whether `tag` is whole words of `name`. An underscore may come before a type, but also continues one.
fn mentions(name: &str, tag: &str) -> bool {
    let name = format!("-{name}-").replace('/', "-").to_lowercase();
    let tag = tag.replace('/', "-").to_lowercase();
    let is_whole =
        |at: usize| name[..at].ends_with(SEPARATORS) && name[at + tag.len()..].starts_with(['-', '.']);
    name.match_indices(&tag).any(|(at, _)| is_whole(at))
}

/// All parts of the model that `tag` names: by its type, or by its file's name.
pub(super) fn choose(files: &[String], tag: Option<&str>) -> Result<Vec<String>> {
    let models = models(files);
    let first = base_name(models.keys().next().context("it has no GGUF file")?);
    // A model's label is its name without the words that all start with.
    let starts = first.rmatch_indices(['-', '.']).map(|(at, _)| &first[..=at]);
    let shared =
        starts.into_iter().find(|start| models.keys().all(|stem| base_name(stem).starts_with(start)));
    let label = |stem| &base_name(stem)[shared.map_or(0, str::len)..];
    let list = |stems: &mut dyn Iterator<Item = &&str>| {
        Vec::from_iter(stems.map(|stem| base_name(stem)[shared.map_or(0, str::len)..].to_owned())).join(", ")
    };

    let named = |tag: &str| {
        if let Some((name, _)) = stem(tag) {
            let is_it =
                |stem: &&&str| [**stem, base_name(stem)].iter().any(|own| own.eq_ignore_ascii_case(name));
            return Vec::from_iter(models.keys().filter(is_it));
        }
        let exact = Vec::from_iter(models.keys().filter(|stem| label(stem).eq_ignore_ascii_case(tag)));
        if exact.is_empty() {
            Vec::from_iter(models.keys().filter(|stem| mentions(stem, tag)))
        } else {
            exact
        }
    };
    let found = match tag {
        Some(tag) => named(tag),
        None => PREFERRED
            .into_iter()
            .map(named)
            .find(|found| !found.is_empty())
            .unwrap_or(models.keys().collect()),
    };
    let [&chosen] = found[..] else {
        ensure!(
            !found.is_empty(),
            "it has no GGUF file for `{}`; it has {}",
            tag.unwrap_or_default(),
            list(&mut models.keys())
        );
        bail!("it has several GGUF files; choose among {}", list(&mut found.into_iter()));
    };
    let file = models[chosen];
    Ok(match stem(file).and_then(|(_, count)| count) {
        Some(count) => {
            let extension = &file[file.len() - ".gguf".len()..];
            (1..=count).map(|part| format!("{chosen}-{part:05}-of-{count:05}{extension}")).collect()
        }
        None => vec![file.to_owned()],
    })
}

/// Spares the download of a file whose name shows that the native engine cannot run it.
pub(super) fn check_type(file: &str) -> Result<()> {
    let name = base_name(file).to_uppercase();
    let is_unread =
        |word: &&str| ["IQ1_", "IQ2_", "IQ3_", "TQ1_", "TQ2_"].iter().any(|start| word.starts_with(start));
    match name.split(['-', '.']).find(is_unread) {
        Some(kind) => bail!("the type {kind} is not supported; choose another, such as {}", PREFERRED[0]),
        None => Ok(()),
    }
}

/// The files in a folder, and in those directly below it.
pub(super) fn files_in(folder: &Path) -> Vec<String> {
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let paths = entries(folder).flat_map(|path| entries(&path).chain([path])).filter(|path| path.is_file());
    paths.filter_map(|path| Some(path.strip_prefix(folder).ok()?.to_str()?.to_owned())).collect()
}

/// A folder that has none of the `usual` files stands for its GGUF file, if it has just one model.
pub(super) fn unless_it_has(path: PathBuf, usual: &[&str]) -> Result<PathBuf> {
    if !path.is_dir() || usual.iter().any(|file| path.join(file).exists()) {
        return Ok(path);
    }
    let files = files_in(&path);
    match Vec::from_iter(models(&files).into_values())[..] {
        [] => Ok(path),
        [file] => Ok(path.join(file)),
        ref several => bail!("{} has several GGUF files; name one of {}", path.display(), several.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_names_one_model_among_files_as_they_are_published() {
        let files = "README.md mmproj-F16.gguf m-1.5B-BF16.gguf m-1.5B-F16.gguf m-1.5B-Q6_K.gguf m-1.5B-Q6_K_L.gguf \
            m-1.5B-UD-Q4_K_M.gguf m-1.5B-Q4_K_M.gguf m-1.5B-UD-Q2_K_XL.gguf Q8_0/m-1.5B-Q8_0-00002-of-00002.gguf";
        let files = Vec::from_iter(files.split(' ').map(str::to_owned));
        let chosen = |files: &[String], tag| {
            choose(files, tag).map_or_else(|error| error.to_string(), |parts| parts.join(" "))
        };
        for (tag, expected) in [
            (None, "m-1.5B-Q4_K_M.gguf"),
            (Some("q4_k_m"), "m-1.5B-Q4_K_M.gguf"),
            (Some("F16"), "m-1.5B-F16.gguf"),
            (Some("Q6_K"), "m-1.5B-Q6_K.gguf"),
            (Some("Q2_K_XL"), "m-1.5B-UD-Q2_K_XL.gguf"),
            (Some("m-1.5B-BF16.gguf"), "m-1.5B-BF16.gguf"),
            (Some("Q8_0"), "Q8_0/m-1.5B-Q8_0-00001-of-00002.gguf Q8_0/m-1.5B-Q8_0-00002-of-00002.gguf"),
            (Some("UD"), "it has several GGUF files; choose among UD-Q2_K_XL, UD-Q4_K_M"),
            (
                Some("Q4_K"),
                "it has no GGUF file for `Q4_K`; it has Q8_0, BF16, F16, Q4_K_M, Q6_K, Q6_K_L, UD-Q2_K_XL, UD-Q4_K_M",
            ),
        ] {
            assert_eq!(chosen(&files, tag), expected);
        }
        assert_eq!(Sidecar::Projector.among(&files), Some(&files[1]));
        let projectors = ["mmproj-m-Q8_0.gguf", "mmproj-m-f32.gguf", "m.mmproj-bf16.gguf"].map(str::to_owned);
        assert_eq!(Sidecar::Projector.among(&projectors), Some(&projectors[2]));
        let with_heads = ["m-Q8_0.gguf", "mtp-m-BF16.gguf", "MTP/mtp-m-Q8_0.gguf"].map(str::to_owned);
        assert_eq!(Sidecar::DraftHead.among(&with_heads), Some(&with_heads[2]));
        assert_eq!(chosen(&with_heads, Some("Q8_0")), with_heads[0]);
        assert!(chosen(&files, Some("1.5B-F16.gguf")).contains("has no GGUF file for"));
        assert_eq!(chosen(&files[..3], None), "m-1.5B-BF16.gguf");
        assert_eq!(chosen(&files[..4], None), "it has several GGUF files; choose among BF16, F16");
        assert_eq!(chosen(&files[..2], Some("F16")), "it has no GGUF file");
    }
}
