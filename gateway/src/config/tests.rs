//! Checks that a config is read as written, and that each mistake is reported with its line.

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
        let keys = Vec::from_iter(config.tenants().remove(0).keys.into_iter().map(|key| key.secret));
        assert_eq!(keys, ["secret-one", "roundhouse-key"]);
    }
}

#[test]
fn a_fault_is_named_with_its_line_and_without_any_key() {
    for (from, to, line, cause) in [
        ("listen", "lisen", 1, "unknown field `lisen`"),
        ("127.0.0.1:9000", "9000", 1, "not an address"),
        ("\"native\"", "\"nativ\"", 3, "did you mean `native`?"),
        ("\"native\"", "\"steam\"", 3, "native, dynamo, llamacpp"),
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
fn each_fault_is_listed_with_a_suggestion_and_none_that_only_follows_from_another() {
    let edits =
        [("listen", "lisen"), ("url", "ulr"), ("[\"local\"]", "[\"Local\"]"), ("models = [", "modles = [")];
    let error =
        Config::parse(&edits.iter().fold(CLEAN.to_owned(), |text, (from, to)| text.replace(from, to)));
    let expected = [
        "line 1: unknown field `lisen`; did you mean `listen`?",
        "line 8: unknown field `ulr`; did you mean `url`?",
        "line 10: there is no backend `Local`; did you mean `local`?",
        "line 15: unknown field `modles`; did you mean `models`?",
    ];
    assert_eq!(error.err().unwrap().to_string(), expected.join("\n"));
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

const TEAMS: &str = r#"store = "postgres://me:secret@db/usage"
limits = "rediss://:secret@cache"
on_store_outage = "Refuse"
anonymous_tenant = "search"
[oidc]
issuer = "https://login.example/"
audience = "llm"
[backends.local]
driver = "native"
model = "owner/name"
[models.chat]
backends = ["local"]
price = { input = 0.5, cached_input = 0.05, output = 2 }
[tenants.search]
keys = ["secret-one", { key = "secret-two", name = "ci", max_concurrent = 2 }]
default_model = "chat"
cost_per_month = 100
on_budget_end = "WARN"
per_key = { requests_per_minute = 30 }
per_model.chat.tokens_per_minute = 1000
"#;

#[test]
fn a_fault_in_the_teams_settings_is_named_with_its_line_and_without_any_secret() {
    Config::parse(TEAMS).unwrap();
    for (from, to, line, cause) in [
        ("postgres://", "mysql://", 1, "sqlite://PATH"),
        ("rediss://", "", 2, "rediss://"),
        ("Refuse", "maybe", 3, "\"serve\" or \"refuse\""),
        ("= \"search\"", "= \"serch\"", 4, "no tenant `serch`"),
        ("https://login", "http://login", 6, "https://"),
        ("audience = \"llm\"", "", 5, "missing field `audience`"),
        ("input = 0.5", "input = -1", 13, "from 0 to"),
        ("input = 0.5", "input = nan", 13, "from 0 to"),
        ("0.05", "5", 11, "`cached_input`"),
        (", output = 2", "", 13, "missing field `output`"),
        ("price =", "# price =", 14, "`chat` has no `price`"),
        ("secret-two", "secret-one", 15, "used twice"),
        ("key = \"secret-two\", ", "", 15, "missing field `key`"),
        ("name = \"ci\"", "nam = \"ci\"", 15, "unknown field `nam`"),
        ("model = \"chat\"", "model = \"code\"", 16, "no model `code`"),
        ("cost_per_month = 100", "models = []", 16, "not among the tenant's `models`"),
        ("cost_per_month = 100", "tokens_per_day = -1", 17, "invalid value"),
        ("WARN", "cut", 18, "\"truncate\""),
        ("requests_per_minute", "weight", 19, "unknown field `weight`"),
        (
            "requests_per_minute = 30",
            "cost_per_month = 101",
            14,
            "in `per_key` of `search`, `cost_per_month` is above",
        ),
        ("max_concurrent = 2", "models = ['code']", 15, "in this key, `models` has `code`"),
        ("audience = \"llm\"", "audience = 'a'\noperator_role = 'ops'", 5, "needs `client_id`"),
        ("audience = \"llm\"", "client_id = 'a'\nadmin_role = 'admins'", 8, "`{tenant}`"),
        ("audience = \"llm\"", "client_id = 'a'\nredirect_url = 'https://llm/'", 8, "/ui/callback"),
        ("anonymous_tenant = \"search\"", "alerts.webhook = 'hooks.example/secret'", 4, "https://"),
        ("model = \"owner/name\"", "model = 'a/b'\nprice = { input = 1 }", 11, "missing field `output`"),
        ("backends = [", "aliases = ['chat']\nbackends = [", 12, "already the name"),
        ("per_model.chat", "per_model.code", 20, "no model `code`"),
    ] {
        let error = Config::parse(&TEAMS.replacen(from, to, 1)).err().expect(to).to_string();
        let is_clear = error.starts_with(&format!("line {line}: ")) && error.contains(cause);
        assert!(is_clear && !error.contains("secret"), "{to}: {error}");
    }
}
