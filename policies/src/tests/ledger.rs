//! Checks that the ledger records every request once.

use super::*;
use crate::ledger::MAX_WAITING;

on_every_store!(each_request_has_one_record_however_it_ends);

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

    assert_eq!(replica.totals().await, [5, 40, 0, 247, 534_000_000, 1]);
    let records = replica.store.requests(&lately(), 100).await.unwrap().rows;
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
        let ledger = Ledger::open(SharedRules::new(rules(Tenant::default())), store.clone(), on_outage, 90);
        // Nothing here waits, so the writer has no turn.
        for _ in 0..MAX_WAITING + 50 {
            drop(ledger.admit(&mut request(1, 1), &mut RequestContext::default()).await);
        }
        ledger.flush().await.unwrap();
        assert_eq!(store.usage(&lately(), &[]).await.unwrap().rows[0][0], Cell::Integer(counted as i64));
        assert_eq!(store.requests(&lately(), 2 * MAX_WAITING).await.unwrap().rows.len(), MAX_WAITING);
    }
}
