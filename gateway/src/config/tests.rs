use super::*;

const CLEAN: &str = r#"listen = "127.0.0.1:9000"
[backends.local]
driver = "native"
model = "owner/name"
isa = "scalar"
[backends.old]
driver = "llamacpp"
url = "http://127.0.0.1:8080"
[models.chat]
backends = ["local"]
fallbacks = ["old"]
defaults = { temperature = 1 }
[tenants.search]
keys = ["secret-one", "${CARGO_PKG_NAME}-key"]
models = ["chat"]
"#;

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let shouted =
        CLEAN.replace("\"native\"", "\"Native\"").replace("scalar", "Scalar").replace(":8080", ":8080/v1/");
    for text in [CLEAN.to_owned(), format!("\u{feff}{}\r\n\r\n", CLEAN.replace('\n', "\r\n")), shouted] {
        let config = Config::parse(&text).unwrap();
        assert_eq!((config.listen.0.port(), config.backends.len()), (9000, 2));
        assert_eq!(config.tenants()[0].keys, ["secret-one", "roundhouse-key"]);
    }
}

#[test]
fn a_fault_is_named_with_its_line_and_without_any_key() {
    for (from, to, line, cause) in [
        ("listen", "lisen", 1, "unknown field `lisen`"),
        ("127.0.0.1:9000", "9000", 1, "not an address"),
        ("\"native\"", "\"nativ\"", 3, "native, dynamo, llamacpp"),
        ("isa = \"scalar\"", "threads = 5000", 3, "`threads` must be at most 1024"),
        ("isa = ", "url = ", 5, "unknown field `url`"),
        ("scalar", "avx3", 5, "scalar, avx2"),
        ("driver = \"llamacpp\"", "", 6, "no `driver`"),
        ("url = \"http://127.0.0.1:8080\"", "", 6, "missing field `url`"),
        ("http://127", "127", 8, "http://"),
        ("[\"local\"]", "[\"old\"]\nlevel = 'tokens'", 9, "needs a `tokenizer`"),
        ("[\"local\"]", "[\"local\"]\nlevel = 'chat'", 9, "`local` does not offer"),
        ("[\"local\"]", "[\"local\"]\nadapter = 'sql'", 9, "`local` cannot take"),
        ("[\"local\"]", "[\"local\"]\nweights = { old = 2 }", 11, "not among the model's `backends`"),
        ("[\"local\"]", "[\"local\"]\ncanary = { backend = 'old', weight = 5 }", 11, "5% is 0.05"),
        ("[\"local\"]", "[\"local\"]\nshadow = { backend = 'new', share = 1 }", 11, "no backend `new`"),
        (":8080\"", ":8080\"\nfields = { topk = true }", 9, "it takes max_tokens"),
        (":8080", ":80800", 8, "up to 65535"),
        ("[\"old\"]", "[\"olde\"]", 11, "no backend `olde`"),
        ("temperature = 1", "temperature = 3", 12, "from 0 to 2"),
        ("temperature", "temp", 12, "unknown field `temp`"),
        ("${CARGO_PKG_NAME}", "${NOT_SET_ANYWHERE}", 14, "`NOT_SET_ANYWHERE` is not set"),
        ("${CARGO_PKG_NAME}-key", "secret-one", 14, "used twice"),
        ("${CARGO_PKG_NAME}-key", " ", 14, "empty"),
        ("[\"secret-one\", \"${CARGO_PKG_NAME}-key\"]", "\"secret-one\"", 14, "a sequence"),
        ("\"secret-one\"", "secret-one", 14, "quoted"),
        ("[\"chat\"]", "[\"Chat\"]", 15, "no model `Chat`"),
    ] {
        let error = Config::parse(&CLEAN.replacen(from, to, 1)).err().expect(to).to_string();
        assert!(
            error.starts_with(&format!("line {line}: "))
                && error.contains(cause)
                && !error.contains("secret"),
            "{to}: {error}"
        );
    }
}

#[test]
fn a_mutated_file_never_panics() {
    let mut rng = fastrand::Rng::with_seed(1);
    let refused = (0..2000).filter(|_| {
        // Not the first line, since a changed address would be looked up.
        let (mut text, at) = (CLEAN.to_owned(), rng.usize(CLEAN.find('\n').unwrap() + 1..CLEAN.len()));
        text.replace_range(at..=at, rng.choice(["", "[", "]", "\"", "=", "é", "\n", "${", "."]).unwrap());
        Config::parse(&text).is_err()
    });
    assert!(refused.count() > 1000);
}
