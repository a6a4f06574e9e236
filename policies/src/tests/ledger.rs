//! Checks that the ledger records every request once.

use super::*;
use crate::ledger::{MAX_WAITING, REFUSALS_PER_MINUTE};

on_every_store!(
    each_request_has_one_record_however_it_ends,
    a_flood_of_refusals_is_counted_whole_and_recorded_within_bounds
);

async fn each_request_has_one_record_however_it_ends(stores: Stores) {
    let replica = Replica::new(&stores, Tenant::default()).await;
    let named = |id: &str| Request { id: id.into(), stop: vec![id.into()], ..request(10, 100) };
    for id in ["ends", "refuses", "breaks"] {
        drop(replica.ask(Request { end_user: Some("\0é".repeat(999)), ..named(id) }).await);
    }
    let (mut left, mut open) =
        (replica.open(named("leaves")).await.unwrap(), replica.open(named("stays")).await.unwrap());
    (&mut left).take(21).count().await;
    (&mut open).take(8).count().await;
    replica.ledger.flush().await.unwrap();
    left.take(20).count().await;

    assert_eq!(replica.totals().await, [5, 40, 0, 247, 534_000_000, 1, 40]);
    let records = replica.store.requests(&ever(), 100).await.unwrap().rows;
    let mut seen =
        Vec::from_iter(records.iter().map(|row| (row[1].text(), row[9].integer().unwrap(), row[13].text())));
    seen.sort();
    let expected = [
        ("breaks", 100, "failed"),
        ("ends", 100, "done"),
        ("leaves", 40, "cancelled"),
        ("refuses", 0, "failed"),
        ("stays", 7, "unfinished"),
    ];
    assert_eq!(seen, expected);
    assert_eq!(records.iter().map(|row| row[4].text().chars().count()).max(), Some(256));
}

#[tokio::test]
async fn beyond_the_bound_a_request_is_refused_or_kept_in_the_totals_alone() {
    for (on_outage, counted) in [(OnOutage::Serve, MAX_WAITING + 50), (OnOutage::Refuse, MAX_WAITING)] {
        let stores = Stores::sqlite();
        let store = stores.open().await;
        let ledger = Ledger::open(
            SharedRules::new(rules(Tenant::default())),
            store.clone(),
            ledger_settings(on_outage),
        );
        // Nothing here waits, so the writer has no turn.
        for _ in 0..MAX_WAITING + 50 {
            drop(ledger.admit(&mut request(1, 1), &mut RequestContext::default()).await);
        }
        ledger.flush().await.unwrap();
        assert_eq!(
            store.usage(&lately(), &[], &Default::default()).await.unwrap().rows[0][0],
            Cell::Integer(counted as i64)
        );
        assert_eq!(store.requests(&ever(), 2 * MAX_WAITING).await.unwrap().rows.len(), MAX_WAITING);
    }
}

async fn a_flood_of_refusals_is_counted_whole_and_recorded_within_bounds(stores: Stores) {
    let replica = Replica::new(&stores, Tenant::default()).await;
    let error = Error::new(ErrorKind::Unauthorized, "no");
    let of_b = Caller { tenant: "b".into(), ..Caller::default() };
    let reject = |id: &str, caller| {
        replica.ledger.reject(Rejection {
            id,
            client_request_id: Some(id),
            route: "",
            caller,
            error: &error,
        });
    };
    let first_minute = calendar::now() / 60_000;
    reject("of b", Some(&of_b));
    let flood = 2 * REFUSALS_PER_MINUTE as usize + 100;
    for number in 0..flood {
        reject(&number.to_string(), None);
        let end_user = Some(number.to_string());
        let mut refused = Request { end_user, stop: vec!["refuses".into()], ..request(1, 1) };
        let permits = replica.chain.admit(&mut refused, &mut RequestContext::default()).await.unwrap();
        permits.end(Some(&error)).await;
    }
    let most = REFUSALS_PER_MINUTE as usize * (calendar::now() / 60_000 - first_minute + 1) as usize;
    assert_eq!(replica.totals().await[5], flood as i64);
    let by_end_user =
        replica.store.usage(&lately(), &[Dimension::EndUser], &Default::default()).await.unwrap();
    assert!(by_end_user.rows.len() <= 10, "{} rows", by_end_user.rows.len());
    let count = async |outcome: &str| {
        let filter = RecordFilter { outcome: Some(outcome.into()), ..ever() };
        replica.store.requests(&filter, 10_000).await.unwrap().rows.len()
    };
    assert!((1..=most + 1).contains(&count("rejected").await));
    // A few may have been written as unfinished.
    assert!((1..=most + 10).contains(&count("failed").await));
    while replica.store.prune(Day(0)).await.unwrap() {}
    assert!(count("rejected").await <= 101);
    replica.store.story("of b", &Viewer::default()).await.unwrap();
}
