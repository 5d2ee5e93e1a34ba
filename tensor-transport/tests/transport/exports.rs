//! Tensors handed over by descriptor.

use std::time::Duration;

use proptest::prelude::*;
use tensor_transport::{Batch, Descriptor, ErrorKind, ExportOptions, Link, Piece};

use crate::support::*;

on_every_link!(
    simulated too:
    a_descriptor_is_fetched_once,
    a_lease_ends_on_expiry_and_on_withdrawal,
    a_shared_export_serves_many
);

fn a_descriptor_is_fetched_once(link: Link) {
    let (owner, holder) = (node(link), node(link));
    for len in [0, SMALL, LARGE] {
        let export = owner
            .export(patterned(&owner, len, 1).reshape([1, len]).unwrap())
            .unwrap();
        let bytes = export.descriptor().to_bytes();
        assert!(bytes.len() <= 48);
        let descriptor = Descriptor::from_bytes(&bytes).unwrap();
        let fetched = holder.fetch(&descriptor).wait().unwrap();
        assert_eq!(fetched.shape(), [1, len]);
        assert_pattern(&fetched, len, 1);
        assert_pattern(&export.released().wait().unwrap(), len, 1);
        assert_fails!(holder.fetch(&descriptor).wait(), ErrorKind::LeaseEnded);

        // The owner need keep no handle.
        let export = owner.export(patterned(&owner, len, 2)).unwrap();
        let descriptor = export.descriptor();
        drop(export.released());
        assert_pattern(
            &holder.fetch_into(&descriptor, fetched).wait().unwrap(),
            len,
            2,
        );
    }
    let export = owner.export(patterned(&owner, 6, 0)).unwrap();
    assert_fails!(
        holder
            .fetch_into(&export.descriptor(), holder.zeros::<u8>([14]).unwrap())
            .wait(),
        ErrorKind::Mismatch { .. }
    );
    assert!(
        export
            .released()
            .wait()
            .unwrap_err()
            .into_tensor()
            .is_some()
    );
    sync(&holder, &owner);
    assert_eq!(owner.pool().stats().allocated_bytes, 0);
}

fn a_lease_ends_on_expiry_and_on_withdrawal(link: Link) {
    let (owner, holder) = pair(link);
    let export = owner
        .export_with(
            patterned(&owner, LARGE, 1),
            ExportOptions::new().expires_in(BRIEF),
        )
        .unwrap();
    let descriptor = export.descriptor();
    assert_pattern(
        &assert_fails!(
            export.released().timeout(Duration::MAX).wait(),
            ErrorKind::Timeout(_)
        )
        .into_tensor()
        .unwrap(),
        LARGE,
        1,
    );
    assert_fails!(holder.fetch(&descriptor).wait(), ErrorKind::LeaseEnded);

    for options in [ExportOptions::new(), ExportOptions::new().writable()] {
        let export = owner
            .export_with(patterned(&owner, LARGE, 2), options)
            .unwrap();
        let remote = holder.open(&export.descriptor()).wait().unwrap();
        let mut tensor = export.withdraw().wait().unwrap();
        fill(tensor.as_bytes_mut().unwrap(), 3);
        let all = || Batch::new([Piece::new(0, 0, LARGE)]);
        assert_fails!(
            remote
                .read(all(), holder.zeros::<u8>([LARGE]).unwrap())
                .wait(),
            ErrorKind::LeaseEnded
        );
        assert_fails!(
            remote.write_from(all(), &pattern(LARGE, 4)),
            ErrorKind::LeaseEnded | ErrorKind::Connection(_)
        );
        sync(&holder, &owner);
        assert_pattern(&tensor, LARGE, 3);
    }

    let dropped = owner
        .export(patterned(&owner, SMALL, 0))
        .unwrap()
        .descriptor();
    assert_fails!(holder.fetch(&dropped).wait(), ErrorKind::LeaseEnded);
}

fn a_shared_export_serves_many(link: Link) {
    let owner = node(link);
    let export = owner
        .export_with(patterned(&owner, LARGE, 5), ExportOptions::new().shared())
        .unwrap();
    for _ in 0..2 {
        let holder = node(link);
        let fetches = [(); 2].map(|()| holder.fetch(&export.descriptor()));
        fetches
            .into_iter()
            .for_each(|fetch| assert_pattern(&fetch.wait().unwrap(), LARGE, 5));
    }
    assert_fails!(export.write_bytes(0, &[1]), ErrorKind::ReadOnly);
    assert_pattern(&export.withdraw().wait().unwrap(), LARGE, 5);
}

proptest! {
    #[test]
    fn other_bytes_are_refused_or_survive_a_round_trip(bytes in prop::collection::vec(0..4u8, 0..16)) {
        match Descriptor::from_bytes(&bytes) {
            Ok(descriptor) => prop_assert_eq!(descriptor.to_bytes(), bytes),
            Err(error) => prop_assert_eq!(error.to_string(), "the bytes are not a descriptor"),
        }
    }
}
