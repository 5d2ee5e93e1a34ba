use std::io::Write;
use std::sync::Arc;

use mr_registry::{Access, Error, Registry};

use crate::support::*;

#[test]
fn an_adopted_vec_is_not_copied_and_comes_back() {
    let registry = Registry::new();
    let values = vec![1.0f32, 2.0, 3.0];
    let address = values.as_ptr().cast();
    let mut buffer = registry.adopt(values);
    assert_eq!((buffer.as_ptr(), buffer.len()), (address, 12));
    assert_eq!(
        registry.find(address, 12).unwrap().access(),
        Access::RemoteRead
    );
    buffer.as_mut_slice().unwrap()[4..8].copy_from_slice(&9f32.to_ne_bytes());

    assert_eq!(buffer.into_owner::<Vec<f32>>().unwrap(), [1.0, 9.0, 3.0]);
    assert!(registry.find(address, 1).is_none());
}

#[test]
fn empty_values_and_values_that_hold_their_own_bytes_work() {
    let registry = Registry::new();
    assert!(
        registry
            .adopt(Vec::<u64>::new())
            .as_slice()
            .unwrap()
            .is_empty()
    );
    let mut array = registry.adopt_with([0u8; 4], Access::RemoteReadWrite);
    assert_eq!(array.region().access(), Access::RemoteReadWrite);
    array.as_mut_slice().unwrap()[2] = 7;
    assert_eq!(array.into_owner::<[u8; 4]>().unwrap(), [0, 0, 7, 0]);
}

#[test]
fn the_owner_comes_back_only_as_its_own_type_and_when_nothing_uses_it() {
    let buffer = Registry::new()
        .adopt(pattern(1, 100))
        .into_owner::<String>()
        .unwrap_err();
    let in_flight = buffer.region().clone();
    let buffer = buffer.into_owner::<Vec<u8>>().unwrap_err();
    assert!(holds(&buffer, 1) && buffer.is_writable());
    drop(in_flight);

    let buffer = buffer.into_read_only();
    let view = buffer.view(0..1).unwrap();
    let buffer = buffer.into_owner::<Vec<u8>>().unwrap_err();
    drop(view);
    assert_eq!(buffer.into_owner::<Vec<u8>>().unwrap(), pattern(1, 100));
}

#[test]
fn a_region_in_use_keeps_the_owner_after_the_guard_drops() {
    let values: Arc<[u32]> = Arc::new([1, 2, 3]);
    let in_flight = Registry::new()
        .adopt_read_only(Arc::clone(&values))
        .region()
        .clone();
    assert_eq!(Arc::strong_count(&values), 2);
    drop(in_flight);
    assert_eq!(Arc::strong_count(&values), 1);
}

#[test]
fn views_of_a_mapped_file_share_its_region_and_refuse_writes() {
    let registry = Registry::new();
    let contents = pattern(2, 20_000);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&contents).unwrap();
    // SAFETY: the file has no name, and is not written again.
    let whole = unsafe { registry.map_file(&file) }.unwrap();
    let mut first = whole.view(10..9000).unwrap();
    let second = whole.view(8000..20_000).unwrap().view(5..50).unwrap();
    drop((whole, file));

    assert_eq!(first.as_slice().unwrap(), &contents[10..9000]);
    assert_eq!(second.as_slice().unwrap(), &contents[8005..8050]);
    assert_eq!(first.region().id(), second.region().id());
    assert!(!first.region().is_writable());
    assert!(matches!(
        first.as_mut_slice(),
        Err(Error::ReadOnly { len: 8990, .. })
    ));
    for (start, end) in [(0, 46), (46, 46), (3, 2), (1, usize::MAX)] {
        assert!(matches!(
            second.view(start..end),
            Err(Error::OutOfBounds { len: 45, .. })
        ));
    }
    drop((first, second));
    assert_eq!(registry.stats().regions, 0);
}

#[test]
fn an_empty_file_maps_and_a_write_only_one_does_not() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let write_only = std::fs::File::create(file.path()).unwrap();
    // SAFETY: nothing writes to the file.
    let map = |file| unsafe { Registry::global().map_file(file) };
    assert!(map(file.as_file()).unwrap().is_empty());
    assert!(matches!(map(&write_only), Err(Error::MapFile(_))));
}

#[test]
fn a_pool_block_is_shared_only_when_read_only_and_freed_by_its_last_view() {
    let pool = lone_pool().build();
    assert!(matches!(
        pool.registry().adopt(vec![0u8]).view(0..1),
        Err(Error::Writable)
    ));
    let mut buffer = pool.alloc(1000).unwrap();
    fill(&mut buffer, 4);
    assert!(matches!(buffer.view(0..1), Err(Error::Writable)));

    let mut view = buffer
        .into_read_only()
        .view(0..500)
        .unwrap()
        .into_owner::<Vec<u8>>()
        .unwrap_err();
    let _other = pool.alloc_zeroed(1000).unwrap();
    assert!(holds(&view, 4) && view.as_mut_slice().is_err());
    assert_eq!(pool.stats().buffers, 2);
    drop(view);
    assert_eq!(pool.stats().buffers, 1);
}

#[test]
fn a_sealed_copy_is_aligned_listed_and_beyond_anyones_writing() {
    let registry = Registry::new();
    let parts: [&[u8]; 3] = [b"one", b"", &[7; 5000]];
    let mut buffers = registry.seal(&parts).unwrap();
    for (buffer, part) in buffers.iter().zip(parts) {
        assert_eq!(
            (buffer.as_slice().unwrap(), buffer.as_ptr().addr() % 64),
            (part, 0)
        );
    }
    assert!(matches!(
        buffers[0].as_mut_slice(),
        Err(Error::ReadOnly { .. })
    ));
    let region = registry.find(buffers[2].as_ptr(), 5000).unwrap();
    let mut file = std::fs::File::from(region.shared_file().unwrap().try_clone_to_owned().unwrap());
    assert_eq!(
        file.write(b"x").unwrap_err().kind(),
        std::io::ErrorKind::PermissionDenied
    );
    assert!(registry.seal(&[]).unwrap().is_empty());
}
