//! Requests in flight at once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use roundhouse_api::{Error, ErrorKind, Request};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::tenant::by_name;
use crate::{Permit, Policy, Tenant};

pub struct Concurrency(HashMap<Arc<str>, (u32, Arc<Semaphore>)>);

impl Concurrency {
    pub fn new(tenants: &[Tenant]) -> Self {
        let seats = |limit: u32| (limit, Arc::new(Semaphore::new(limit as usize)));
        Self(by_name(tenants, |tenant| tenant.max_concurrent.map(|limit| seats(limit.get()))))
    }
}

impl Permit for Option<OwnedSemaphorePermit> {}

impl Policy for Concurrency {
    type Permit = Option<OwnedSemaphorePermit>;

    fn admit(&self, request: &Request) -> Result<Self::Permit, Error> {
        let Some((limit, seats)) = self.0.get(&request.caller.tenant) else { return Ok(None) };
        seats.clone().try_acquire_owned().map(Some).map_err(|_| {
            let message = format!("over the limit of {limit} requests at once (`max_concurrent`)");
            Error::new(ErrorKind::RateLimited, message).retry_after(Duration::from_secs(1))
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream};
    use roundhouse_api::Reply;
    use tower::{Layer, Service, service_fn};

    use super::*;
    use crate::PolicyLayer;

    /// B05
    #[tokio::test]
    async fn a_seat_is_held_exactly_as_long_as_its_request_however_that_ends() {
        let tenant = Tenant { max_concurrent: 3.try_into().ok(), ..Tenant::default() };
        let backend = service_fn(async |request: Request| match request.model.as_str() {
            "fails" => Err(Error::new(ErrorKind::Unavailable, "down")),
            _ => Ok(Reply { backend: "".into(), events: stream::pending().boxed() }),
        });
        let mut service = PolicyLayer(Arc::new(Concurrency::new(&[tenant]))).layer(backend);
        let (mut rng, mut open) = (fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..2000 {
            let model = if rng.bool() { "fails" } else { "streams" };
            let call = service.call(Request { model: model.into(), ..Request::default() });
            match rng.u8(0..4) {
                0 => drop((call, open.pop())),
                _ => match call.await {
                    Ok(reply) => open.push(reply),
                    Err(error) => assert_eq!(error.kind == ErrorKind::RateLimited, open.len() == 3),
                },
            }
            assert!(open.len() <= 3);
        }
    }
}
