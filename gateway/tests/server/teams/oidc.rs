//! Tokens from a stand-in for an OpenID Connect provider.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};

use super::*;

pub(super) struct Signer(Header, EncodingKey);

impl Signer {
    pub(super) fn new(id: &str, algorithm: Algorithm) -> Self {
        let key = match algorithm {
            Algorithm::ES256 => {
                let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
                EncodingKey::from_ec_der(pair.to_pkcs8v1().unwrap().as_ref())
            }
            Algorithm::RS256 => {
                use aws_lc_rs::encoding::AsDer;
                let pkcs8 = aws_lc_rs::rsa::KeyPair::generate(aws_lc_rs::rsa::KeySize::Rsa2048)
                    .unwrap()
                    .as_der()
                    .unwrap();
                // The key itself follows PKCS #8's 26 bytes of header.
                EncodingKey::from_rsa_der(&pkcs8.as_ref()[26..])
            }
            _ => EncodingKey::from_secret(&[7; 32]).unwrap(),
        };
        Self(Header { kid: Some(id.into()), ..Header::new(algorithm) }, key)
    }

    pub(super) fn public(&self) -> Value {
        merged(json!(Jwk::from_encoding_key(&self.1, self.0.alg).unwrap()), json!({"kid": self.0.kid}))
    }
}

pub(super) struct Issuer {
    pub(super) url: String,
    /// `null` while it is down.
    keys: Arc<Mutex<Value>>,
    fetches: Arc<AtomicUsize>,
}

impl Issuer {
    pub(super) fn start(keys: Value) -> Self {
        let (keys, fetches) = (Arc::new(Mutex::new(keys)), Arc::new(AtomicUsize::new(0)));
        let (published, counter) = (keys.clone(), fetches.clone());
        let url = Fake::listen(move |head, _, socket| {
            let keys = published.lock().unwrap().clone();
            let status = if keys.is_null() { 503 } else { 200 };
            let body = if head.starts_with("GET /realm/.well-known/openid-configuration ") {
                counter.fetch_add(1, SeqCst);
                json!({"jwks_uri": format!("http://{}/keys", socket.local_addr()?)})
            } else {
                json!({"keys": keys})
            };
            write!(socket, "HTTP/1.1 {status} Scripted\r\nconnection: close\r\n\r\n{body}")
        });
        Self { url: url + "/realm", keys, fetches }
    }

    fn site(&self) -> Site {
        let oidc =
            format!("oidc = {{ issuer = '{}/', audience = 'llm', tenant_claim = 'org.teams' }}", self.url);
        Site::new(&format!("{oidc}\ntenants.a.per_key.requests_per_minute = 1000\ntenants.b = {{}}"))
    }

    pub(super) fn token(&self, signer: &Signer, claims: Value) -> String {
        let usual = json!({
            "iss": self.url, "aud": ["other", "llm"], "sub": "job-7", "exp": get_current_timestamp() + 600,
            "org": {"teams": ["staff", "a"]},
        });
        let mut claims = merged(usual, claims);
        claims.as_object_mut().unwrap().retain(|_, claim| !claim.is_null());
        jsonwebtoken::encode(&signer.0, &claims, &signer.1).unwrap()
    }
}

#[test]
fn a_token_names_its_tenant_only_if_all_of_it_is_right() {
    let [rsa, curve, shared] = [("r", Algorithm::RS256), ("e", Algorithm::ES256), ("s", Algorithm::HS256)]
        .map(|(id, kind)| Signer::new(id, kind));
    let issuer = Issuer::start(json!([{"kty": "new"}, rsa.public(), curve.public(), shared.public()]));
    let site = issuer.site();
    let server = site.serve();
    let ask = |signer, claims| server.ask(&issuer.token(signer, claims), 1, json!({}));
    assert_eq!(ask(&rsa, json!({})).ok().header("x-ratelimit-limit-requests"), Some("1000"));
    ask(&curve, json!({"org.teams": "b"})).ok();
    assert_eq!(issuer.fetches.load(SeqCst), 1);
    let used = server.admin("/admin/usage?by=tenant,key&format=csv").text;
    assert!(used.contains("\na,oidc:job-7,") && used.contains("\nb,oidc:job-7,"), "{used}");

    let now = get_current_timestamp();
    for (claims, status, cause) in [
        (json!({"exp": now - 120}), 401, "expired"),
        (json!({"nbf": now + 600}), 401, "not valid yet"),
        (json!({"exp": null}), 401, "no `exp`"),
        (json!({"aud": null}), 401, "no `aud`"),
        (json!({"iss": null}), 401, "no `iss`"),
        (json!({"aud": "other"}), 401, "another audience"),
        (json!({"iss": "https://login.example"}), 401, "another issuer"),
        (json!({"sub": "a\0"}), 401, "`sub`"),
        (json!({"org": {"teams": "staff"}}), 403, "names no tenant"),
        (json!({"org": 1}), 403, "names no tenant"),
        (json!({"org": {"teams": ["a", "b"]}}), 403, "more than one tenant"),
    ] {
        ask(&curve, claims).error(status, cause);
    }
    let [stranger, mismatched] = [Algorithm::ES256, Algorithm::HS256].map(|kind| Signer::new("e", kind));
    for (signer, cause) in [(&stranger, "signature"), (&mismatched, "signature"), (&shared, "no such key")] {
        ask(signer, json!({})).error(401, cause);
    }
    server.ask("not.a.token", 1, json!({})).error(401, "no signed JWT");
}

#[test]
fn the_issuers_keys_rotate_and_outlast_its_outage() {
    let [old, new] = ["old", "new"].map(|id| Signer::new(id, Algorithm::ES256));
    let issuer = Issuer::start(json!([old.public()]));
    let site = issuer.site();
    let server = site.serve();
    let status = |server: &Server, signer| {
        server.with(&issuer.token(signer, json!({})), "GET", "/v1/models", Value::Null).status
    };
    assert_eq!(status(&server, &old), 200);

    *issuer.keys.lock().unwrap() = Value::Null;
    let mut tries = 0;
    eventually("the keys are asked for again", || {
        tries += 1;
        status(&server, &new) == 401 && issuer.fetches.load(SeqCst) > 1
    });
    assert_eq!((status(&server, &old), issuer.fetches.load(SeqCst)), (200, 2), "after {tries} unknown keys");
    assert_eq!(status(&site.serve(), &old), 503);

    *issuer.keys.lock().unwrap() = json!([new.public()]);
    eventually("the new key works", || status(&server, &new) == 200);
    assert_eq!(status(&server, &old), 401);
}
