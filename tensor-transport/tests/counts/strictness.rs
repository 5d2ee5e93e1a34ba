//! An instant NIC refuses what a real one would, so that the counts are those of a link that works.

use verbs_core::CompletionStatus;

use crate::bare::Bare;
use crate::support::instant_nic;

#[test]
fn a_send_slot_is_freed_only_by_polling() {
    let nic = instant_nic();
    let mut bare = Bare::new(&nic, 4, 4096);
    bare.read(3, 8).unwrap();
    assert_eq!(bare.read(2, 8).unwrap_err().posted(), 1);
    bare.poll().result().unwrap();
    assert_eq!(bare.read(4, 8).unwrap_err().posted(), 3);
}

#[test]
fn a_bad_range_or_key_fails_the_queue_pair() {
    let nic = instant_nic();
    for (len, key_change, status) in [
        (4097, 0, CompletionStatus::RemoteAccess),
        (8, 1, CompletionStatus::LocalProtection),
    ] {
        let mut bare = Bare::new(&nic, 4, 4096);
        bare.lkey ^= key_change;
        bare.read(1, len).unwrap();
        assert_eq!(bare.poll().result().unwrap_err().status(), status);
        bare.lkey ^= key_change;
        bare.read(1, 8).unwrap();
        assert!(bare.poll().result().unwrap_err().is_flush());
    }
}
