//! The double refuses what a NIC would, so that the counts are those of a link that works.

use verbs_core::CompletionStatus;
use verbs_double::Double;

use crate::bare::Bare;

#[test]
fn a_send_slot_is_freed_only_by_polling() {
    let double = Double::load();
    let mut bare = Bare::new(&double, 4, 4096);
    bare.read(3, 8).unwrap();
    assert_eq!(bare.read(2, 8).unwrap_err().posted(), 1);
    bare.poll().result().unwrap();
    assert_eq!(bare.read(4, 8).unwrap_err().posted(), 3);
}

#[test]
fn a_bad_range_or_key_fails_the_queue_pair() {
    let double = Double::load();
    for (len, key_change, status) in [
        (4097, 0, CompletionStatus::RemoteAccess),
        (8, 1, CompletionStatus::LocalProtection),
    ] {
        let mut bare = Bare::new(&double, 4, 4096);
        bare.key ^= key_change;
        bare.read(1, len).unwrap();
        assert_eq!(bare.poll().result().unwrap_err().status(), status);
        bare.key ^= key_change;
        bare.read(1, 8).unwrap();
        assert!(bare.poll().result().unwrap_err().is_flush());
    }
}
