//! Decodes a request. The input is a path, a space, and a body.

#![no_main]

use roundhouse_protocols::{DecodeContext, PostRoute, ProtocolSettings, TgiLimits};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.splitn(2, |byte| *byte == b' ');
    let path = String::from_utf8_lossy(parts.next().unwrap_or_default());
    let (Some(route), Some(body)) = (PostRoute::at(&path), parts.next()) else { return };
    let tgi = TgiLimits { best_of: 2, stop_sequences: 4, top_n_tokens: 5, max_concurrent_requests: None };
    let settings = ProtocolSettings { refuses_unknown_fields: false, image_hosts: Vec::new(), tgi };
    let mut context = DecodeContext::new(&settings, route.family());
    match route.decode(body.to_vec(), &mut context) {
        Ok((request, _)) => drop(request.memory_bytes()),
        Err(error) => drop(context.family.refusal(&error)),
    }
    context.ignored_header();
});
