//! What a program sees on any host, with or without RDMA.

use verbs_core::*;

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(Device, Context, ProtectionDomain, MemoryRegion, AsyncEvents)>();
    shareable::<(
        CompletionChannel,
        CompletionQueue,
        QueuePair,
        SendRequest<'_>,
    )>();
    shareable::<(
        BufferedQueuePair,
        RegisteredBuffer,
        ExposedBuffer,
        Refused,
        Error,
    )>();
};

#[test]
fn listing_gives_devices_or_the_reason_for_none() {
    match devices() {
        Ok(devices) => assert!(!devices.is_empty()),
        Err(error) => assert!(matches!(error, Error::Unavailable(_)), "{error}"),
    }
}
