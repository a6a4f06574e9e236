//! Checks that the stores keep keys and usage correctly.

use std::collections::BTreeMap;

use roundhouse_api::Usage;

use super::*;
use crate::tests::{Stores, ever, lately, on_every_store};
use crate::{Day, Identity, Orders, Rules, SharedRules, Tenant};

on_every_store!(
    a_key_works_from_its_making_until_it_expires_or_is_revoked,
    a_batch_that_is_sent_twice_counts_once,
    any_report_equals_the_sum_of_its_records,
    totals_outlive_records,
    a_migration_keeps_the_data_and_is_all_or_nothing,
    refused_requests_are_counted_apart,
    a_revocation_and_an_order_hold_here_at_once_and_are_stored_when_that_can_be_done,
);

fn batch(number: i64, records: Vec<Record>) -> Batch {
    let mut batch = Batch { number, ..Batch::default() };
    for record in &records {
        *batch.totals.entry(record.totals_key()).or_default() += record.totals();
    }
    Batch { records, ..batch }
}

fn record(day: Day, output_tokens: usize) -> Record {
    let usage = Usage { output_tokens, ..Usage::default() };
    Record { time: day.start(), id: fastrand::u64(..).to_string(), usage, ..Record::default() }
}

async fn output(store: &Store, selection: &UsageFilter) -> i64 {
    store.usage(selection, &[], &Default::default()).await.unwrap().rows[0][3].integer().unwrap()
}

async fn a_key_works_from_its_making_until_it_expires_or_is_revoked(stores: Stores) {
    let (store, tenants) = (stores.open().await, vec![Tenant { name: "a".into(), ..Tenant::default() }]);
    let rules = SharedRules::new(Rules { tenants, ..Rules::default() });
    let identity = Identity::open(rules, store.clone(), OnOutage::Refuse).await.unwrap();
    let make = async |tenant: &str, expires: Option<&str>| {
        let expires = expires.map(KeySettings::expiry).transpose()?;
        let settings = KeySettings { name: "it's; é".into(), expires, ..KeySettings::default() };
        let key = NewKey { tenant: tenant.into(), settings, ..NewKey::default() };
        store.create_key(key).await.map(|made| [0, 16].map(|column| made.rows[0][column].text().to_owned()))
    };
    let refusal = async |key: &str| identity.caller(Some(key)).await.err().map(|error| error.message);

    let [id, key] = make("a", Some("90D")).await.unwrap();
    assert_eq!(*identity.caller(Some(&key)).await.unwrap().key, id);
    let all = store.query(Lane::Quick, "SELECT * FROM roundhouse_keys", vec![]).await.unwrap();
    assert!(!format!("{all:?}").contains(&key[3..]));
    let revoked = store.revoke_key(&id).await.unwrap().rows;
    assert_eq!(store.revoke_key(&id).await.unwrap().rows, revoked);
    assert_eq!(
        store.keys(&KeyFilter { tenant: Some("a".into()), ..KeyFilter::default() }, None).await.unwrap().rows,
        revoked
    );
    identity.refresh().await;
    assert_eq!(refusal(&key).await.unwrap(), "the key has been revoked");
    assert_eq!(store.revoke_key("key_0").await.err().unwrap().kind, ErrorKind::NotFound);

    let [_, brief] = make("a", Some("20ms")).await.unwrap();
    while refusal(&brief).await.is_none() {}
    assert_eq!(refusal(&brief).await.unwrap(), "the key has expired");
    assert!(refusal(&make("gone", None).await.unwrap()[1]).await.is_some());
    for (expires, is_valid) in [
        ("2999-01-01", true),
        ("2999-01-01T10:00:00+02:00", true),
        ("2001-01-01", false),
        ("-1d", false),
        ("30", false),
    ] {
        assert_eq!(make("a", Some(expires)).await.is_ok(), is_valid, "{expires}");
    }
}

async fn a_batch_that_is_sent_twice_counts_once(stores: Stores) {
    let store = stores.open().await;
    let [first, second] = [1, 2].map(|number| batch(number, vec![record(Day::today(), 10)]));
    for batch in [&first, &first, &second, &first, &second] {
        store.write(batch, "here").await.unwrap();
    }
    assert_eq!(
        (output(&store, &lately()).await, store.requests(&ever(), 9).await.unwrap().rows.len()),
        (20, 2)
    );
}

async fn any_report_equals_the_sum_of_its_records(stores: Stores) {
    let (store, mut rng, names) = (stores.open().await, fastrand::Rng::with_seed(1), ["a", "B", "é'$1"]);
    let start = "2024-01-01".parse::<Day>().unwrap().0;
    let records = Vec::from_iter((0..600).map(|_| {
        let [tenant, key, model] = [(); 3].map(|()| rng.choice(names).unwrap().into());
        let [backend, end_user] = [(); 2].map(|()| rng.choice(names).filter(|_| rng.bool()).map(Into::into));
        Record {
            tenant,
            key,
            model,
            backend,
            end_user,
            ..record(Day(start + rng.i64(0..100)), rng.usize(0..1000))
        }
    }));
    for (number, part) in (1..).zip(records.chunks(200)) {
        store.write(&batch(number, part.to_vec()), "here").await.unwrap();
    }
    let label = |tenant: &str| (tenant != "B").then_some("x");
    let labels = names
        .map(|name| (name.into(), label(name).map(|text| ("unit".into(), text.into())).into_iter().collect()))
        .into();
    for _ in 0..200 {
        use Dimension::{Backend, EndUser, Key, Label, Model, Tenant};
        let mut by = [Dimension::Day, Tenant, Key, Model, Backend, EndUser, Label("unit".into())];
        rng.shuffle(&mut by);
        let (by, from) = (&by[..rng.usize(1..=4)], Day(start + rng.i64(-5..60)));
        let tenant = rng.choice(names).filter(|_| rng.bool()).map(str::to_owned);
        let selection = UsageFilter {
            from,
            to: Day(from.0 + rng.i64(0..90)),
            viewer: Viewer { tenant: tenant.clone(), member: None, hides_members: false },
        };
        let mut expected = BTreeMap::<Vec<Cell>, i64>::new();
        let is_in = |record: &&Record| {
            (from..=selection.to).contains(&Day::of(record.time))
                && tenant.as_ref().is_none_or(|it| **it == *record.tenant)
        };
        for record in records.iter().filter(is_in) {
            let group = by.iter().flat_map(|dimension| match dimension {
                Dimension::Day => vec![Day::of(record.time).0.into()],
                Dimension::Tenant => vec![(*record.tenant).into()],
                Dimension::Key => vec![(*record.key).into(), Cell::Null],
                Dimension::Model => vec![(*record.model).into()],
                Dimension::Backend => vec![record.backend.as_deref().into()],
                Dimension::EndUser => vec![record.end_user.as_deref().into()],
                Dimension::Label(_) | Dimension::Owner => vec![label(&record.tenant).into()],
            });
            *expected.entry(group.collect()).or_default() += record.usage.output_tokens as i64;
        }
        let rows = store.usage(&selection, by, &labels).await.unwrap().rows;
        let found =
            rows.iter().map(|row| (row[..row.len() - 7].to_vec(), row[row.len() - 4].integer().unwrap()));
        assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));
    }
}

async fn totals_outlive_records(stores: Stores) {
    let (store, today) = (stores.open().await, Day::today());
    store
        .write(&batch(1, [100, 91, 90, 0].map(|age| record(Day(today.0 - age), 1)).into()), "here")
        .await
        .unwrap();
    while store.prune(Day(today.0 - 90)).await.unwrap() {}
    let all = UsageFilter { from: Day(today.0 - 200), to: today, viewer: Viewer::default() };
    assert_eq!((output(&store, &all).await, store.requests(&ever(), 9).await.unwrap().rows.len()), (4, 2));
}

async fn a_migration_keeps_the_data_and_is_all_or_nothing(stores: Stores) {
    let store = stores.open().await;
    store.write(&batch(1, vec![record(Day::today(), 7)]), "here").await.unwrap();
    let next = "ALTER TABLE roundhouse_totals ADD COLUMN images BIGINT";
    let migrate =
        async |script| schema::migrate(&*store.sql, &[schema::MIGRATIONS, &[script]].concat()).await;
    let broken = format!("{next}; SELECT nothing FROM nowhere");
    migrate(&broken).await.unwrap_err();
    migrate(next).await.unwrap();
    assert_eq!(output(&store, &lately()).await, 7);
    // To this release, it is now a newer store.
    let refusal = schema::migrate(&*store.sql, schema::MIGRATIONS).await.unwrap_err();
    assert!(refusal.to_string().contains("upgrade Roundhouse"), "{refusal}");
}

async fn refused_requests_are_counted_apart(stores: Stores) {
    let store = stores.open().await;
    let ended = |outcome, backend: Option<&str>| Record {
        outcome,
        backend: backend.map(Into::into),
        ..record(Day::today(), 0)
    };
    let records = vec![
        ended("done", Some("b")),
        ended("limited", None),
        ended("failed", None),
        ended("failed", Some("b")),
    ];
    store.write(&batch(1, records), "here").await.unwrap();
    let sums = store.usage(&lately(), &[], &Default::default()).await.unwrap().rows.remove(0);
    assert_eq!([&sums[0], &sums[5]], [&Cell::Integer(4), &Cell::Integer(2)]);
}

async fn a_revocation_and_an_order_hold_here_at_once_and_are_stored_when_that_can_be_done(stores: Stores) {
    let store = stores.open().await;
    let tenants = vec![Tenant { name: "a".into(), ..Tenant::default() }];
    let rules = SharedRules::new(Rules { tenants, ..Rules::default() });
    let identity = Identity::open(rules, store.clone(), OnOutage::Serve).await.unwrap();
    let orders = Orders::open(store.clone()).await.unwrap();
    let made = store.create_key(NewKey { tenant: "a".into(), ..NewKey::default() }).await.unwrap();
    let [id, key] = [0, 16].map(|column| made.rows[0][column].text());
    identity.caller(Some(key)).await.unwrap();

    let rename = async |from: &str, to: &str| {
        let renames =
            ["keys", "orders"].map(|table| format!("ALTER TABLE {from}_{table} RENAME TO {to}_{table}"));
        store.transact(renames.map(|sql| Statement::once(&sql, vec![])).into()).await.unwrap();
    };
    rename("roundhouse", "away").await;
    assert!(identity.revoke(id).await.err().unwrap().message.contains("not stored yet"));
    assert_eq!(identity.caller(Some(key)).await.unwrap_err().message, "the key has been revoked");
    orders.set(OrderKind::Drain, "b", true);
    orders.sync().await.unwrap_err();
    assert!(orders.is_on(OrderKind::Drain, "b") && !orders.is_on(OrderKind::Suspend, "b"));

    rename("away", "roundhouse").await;
    while store.keys(&KeyFilter::default(), None).await.unwrap().rows[0][5] == Cell::Null
        || store.orders().await.unwrap().is_empty()
    {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// The file was written by the first release: two keys, one of them revoked, four replies and two refusals.
#[tokio::test]
async fn a_store_of_the_first_schema_opens_whole() {
    let stores = Stores::sqlite();
    let StoreUrl::Sqlite(path) = &stores.store else { unreachable!() };
    std::fs::write(path, include_bytes!("migrations/written-at-1.sqlite")).unwrap();
    let store = stores.open().await;

    let month = UsageFilter {
        from: "2027-01-01".parse().unwrap(),
        to: "2027-01-31".parse().unwrap(),
        viewer: Viewer::default(),
    };
    let rows = store.usage(&month, &[Dimension::Tenant], &Default::default()).await.unwrap().rows;
    let sums = Vec::from_iter(
        rows.iter().map(|row| (row[0].text(), Vec::from_iter(row.iter().filter_map(Cell::integer)))),
    );
    assert_eq!(
        sums,
        [("ads", vec![1, 31, 0, 4, 39_000_000, 0, 0]), ("search", vec![5, 93, 32, 12, 117_000_000, 2, 0])]
    );
    assert_eq!(store.requests(&ever(), 9).await.unwrap().rows.len(), 6);

    let tenants = ["ads", "search"].map(|name| Tenant { name: name.into(), ..Tenant::default() }).into();
    let rules = SharedRules::new(Rules { tenants, ..Rules::default() });
    let identity = Identity::open(rules, store.clone(), OnOutage::Refuse).await.unwrap();
    let [live, revoked] = [
        "rh-eb41d3498b5c7923e459a17da513f48831dbc8ce9695dfb1",
        "rh-a11a7c86aa70e7f7cd666e4b129289583c8bce86e64edff1",
    ];
    assert_eq!(&*identity.caller(Some(live)).await.unwrap().tenant, "search");
    assert_eq!(identity.caller(Some(revoked)).await.unwrap_err().message, "the key has been revoked");
    store.set_order(&Order { kind: OrderKind::Suspend, name: "ads".into() }, true).await.unwrap();
    assert_eq!(store.orders().await.unwrap().len(), 1);
}

async fn open_at_once(stores: Stores) {
    futures::future::join_all((0..4).map(|_| stores.open())).await;
}

#[tokio::test]
async fn processes_may_create_one_file_at_once() {
    for _ in 0..10 {
        open_at_once(Stores::sqlite()).await;
    }
}

#[tokio::test]
async fn a_newer_corrupt_or_foreign_file_is_refused_untouched() {
    let stores = Stores::sqlite();
    let (store, StoreUrl::Sqlite(path)) = (stores.open().await, &stores.store) else { unreachable!() };
    store.write(&batch(1, (0..500).map(|_| record(Day::today(), 1)).collect()), "here").await.unwrap();
    store.close().await;
    let sound = std::fs::read(path).unwrap();
    let edited = |bytes: &[u8], sql: &str| {
        let copy = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&copy, bytes).unwrap();
        rusqlite::Connection::open(&copy).unwrap().execute_batch(sql).unwrap();
        std::fs::read(copy).unwrap()
    };
    for (bytes, cause) in [
        (edited(&sound, "UPDATE roundhouse_schema SET version = 99"), "version 99"),
        (edited(&sound, "DELETE FROM roundhouse_schema"), "corrupt"),
        (edited(&sound, "DROP TABLE roundhouse_totals"), "corrupt"),
        (edited(&[], "CREATE TABLE recipes (name TEXT)"), "another program's"),
        (sound[..sound.len() / 2].to_vec(), "corrupt"),
        ([&sound[..sound.len() - 4096], &[7; 4096]].concat(), "corrupt"),
        (b"listen = 'this is a config'\n".repeat(99), "no database"),
    ] {
        let file = tempfile::NamedTempFile::new_in(path.parent().unwrap()).unwrap();
        std::fs::write(&file, &bytes).unwrap();
        let refusal = Store::open(&StoreUrl::Sqlite(file.path().into())).await.err().expect(cause);
        assert!(format!("{refusal:#}").contains(cause), "{refusal:#}");
        assert!(std::fs::read(file).unwrap() == bytes, "{cause}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run .ci/stores"]
async fn on_store_servers_replicas_may_start_at_once_and_a_damaged_schema_is_refused_untouched() {
    open_at_once(Stores::servers()).await;
    for (damage, cause) in [
        ("UPDATE roundhouse_schema SET version = 99", "version 99"),
        ("DELETE FROM roundhouse_schema", "corrupt"),
        ("DROP TABLE roundhouse_totals CASCADE", "corrupt"),
        ("DROP TABLE roundhouse_schema", "already exists"),
    ] {
        let url = roundhouse_testkit::store_servers::empty_postgres();
        Store::open(&url.parse().unwrap()).await.unwrap();
        roundhouse_testkit::store_servers::psql(&url, damage);
        let tables = roundhouse_testkit::store_servers::psql(&url, r"\dt");
        let refusal = Store::open(&url.parse().unwrap()).await.err().expect(cause);
        assert!(format!("{refusal:#}").contains(cause), "{refusal:#}");
        assert_eq!(roundhouse_testkit::store_servers::psql(&url, r"\dt"), tables);
    }
}

/// Each statement is one that the release of that schema runs.
async fn older_schemas_open_whole_and_their_writers_go_on(new_stores: fn() -> Stores) {
    for version in [1, 2] {
        let stores = new_stores();
        let old: Box<dyn Sql> = match &stores.store {
            StoreUrl::Sqlite(path) => Box::new(Sqlite::open(path).unwrap()),
            StoreUrl::Postgres(url) => Box::new(Postgres::open(url).await.unwrap()),
            StoreUrl::Memory => unreachable!(),
        };
        // It ends by looking for today's tables.
        schema::migrate(&*old, &schema::MIGRATIONS[..version]).await.unwrap_err();
        let today = Day::today();
        let (time, day, month) = (today.start(), today.0, today.first_of_month().0);
        let write = async |id: &str, also: &[String]| {
            let mut script = vec![
                format!("INSERT INTO roundhouse_requests VALUES ({time}, '{id}', 'a', 'key_1', 'u', 'm', 'b', 10, 0, 5, 7, 1, 2, 'done')
                    ON CONFLICT (time, request_id) DO UPDATE SET outcome = 'done'"),
                format!("INSERT INTO roundhouse_spending VALUES ('a', {day}, '{id}', 15, 7)"),
            ];
            for (grain, day, key) in [(0, day, "key_1"), (1, day, ""), (2, month, "key_1"), (3, month, "")] {
                script.push(format!(
                    "INSERT INTO roundhouse_totals AS old VALUES ({grain}, {day}, 'a', '{key}', 'm', 1, 10, 0, 5, 7)
                    ON CONFLICT (grain, day, tenant, key, model) DO UPDATE SET requests = old.requests + 1,
                    prompt_tokens = old.prompt_tokens + 10, output_tokens = old.output_tokens + 5, cost = old.cost + 7"
                ));
            }
            old.transact(script.iter().chain(also).map(|sql| Statement::once(sql, vec![])).collect())
                .await
                .unwrap();
        };
        let mut first = vec![
            "UPDATE roundhouse_schema SET key_revision = 1".to_owned(),
            format!(
                "INSERT INTO roundhouse_keys (id, digest, tenant, name, created, max_concurrent, revision)
                VALUES ('key_1', '{}', 'a', 'web', 1, 3, 1)",
                crate::digest::digest("rh-old").to_hex()
            ),
            format!(
                "INSERT INTO roundhouse_requests VALUES ({time}, 'no', 'a', 'key_1', NULL, 'm', NULL, 0, 0, 0, 0, NULL, 1, 'limited')"
            ),
        ];
        if version == 2 {
            first.push(format!("INSERT INTO roundhouse_refusals VALUES ({day}, 'a', 'key_1', 'm', 1)"));
            first.push("INSERT INTO roundhouse_orders VALUES ('drain', 'b')".into());
        }
        let ids = ["f".repeat(32), "e".repeat(32)];
        write(&ids[0], &first).await;
        let store = stores.open().await;
        write(&ids[1], &[]).await;
        let newer =
            Record { tenant: "a".into(), key: "key_1".into(), model: "m".into(), ..record(today, 100) };
        store.write(&batch(1, vec![newer]), "here").await.unwrap();

        for (from, to) in [(today, today), (today.first_of_month(), today.last_of_month())] {
            use Dimension::{Backend, EndUser, Key, Model, Tenant};
            for by in [Dimension::Day, Tenant, Key, Model, Backend, EndUser] {
                let filter = UsageFilter { from, to, viewer: Viewer::default() };
                let rows = store.usage(&filter, &[by], &Default::default()).await.unwrap().rows;
                let [row] = &rows[..] else { panic!("{rows:?}") };
                assert_eq!(
                    row[row.len() - 7..],
                    [3, 20, 0, 110, 14, 1, 0].map(Cell::from),
                    "schema {version}"
                );
            }
        }
        assert_eq!(store.requests(&ever(), 9).await.unwrap().rows.len(), 4);
        for id in &ids {
            let story = store.story(id, &Viewer::default()).await.unwrap();
            assert_eq!([story.first("end_user").text(), story.first("backend").text()], ["u", "b"]);
        }
        let of_key = store
            .spent_by_others(&"a".into(), &crate::budget::Holder::Key("key_1".into()), today)
            .await
            .unwrap();
        assert_eq!(of_key.iter().map(|spent| spent.monthly.tokens).sum::<i64>(), 130);
        assert_eq!(store.orders().await.unwrap().len(), version - 1);
        let rules = SharedRules::new(Rules {
            tenants: vec![Tenant { name: "a".into(), ..Tenant::default() }],
            ..Rules::default()
        });
        let caller = Identity::open(rules, store.clone(), OnOutage::Refuse)
            .await
            .unwrap()
            .caller(Some("rh-old"))
            .await;
        assert_eq!(caller.unwrap().profile.unwrap().quota.max_concurrent, 3.try_into().ok());
        while store.prune(today.next()).await.unwrap() {}
        assert!(store.requests(&ever(), 9).await.unwrap().rows.is_empty());
    }
}

#[tokio::test]
async fn older_sqlite_files_open_whole() {
    older_schemas_open_whole_and_their_writers_go_on(Stores::sqlite).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run .ci/stores"]
async fn on_store_servers_older_databases_open_whole() {
    older_schemas_open_whole_and_their_writers_go_on(Stores::servers).await;
}
