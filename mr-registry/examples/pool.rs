//! Allocates from a pool, finds the region behind a slice, and registers it if there is a device.

use mr_registry::{Pool, verbs_core};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pool = Pool::builder().max_bytes(1 << 30).build();
    let mut buffer = pool.alloc(1 << 20)?;
    buffer.as_mut_slice()?.fill(7);

    // A transport is often handed only a slice.
    let slice = &buffer.as_slice()?[100..200];
    let region = pool.registry().find(slice.as_ptr(), slice.len());
    let region = region.ok_or("the slice is in no region")?;
    assert_eq!(region.id(), buffer.region().id());
    println!("the slice is in {region:?}");

    match verbs_core::devices() {
        Ok(devices) => {
            for device in devices {
                let pd = device.open()?.create_protection_domain()?;
                println!("{}: lkey {:#x}", device.name(), region.keys(&pd)?.lkey());
                assert!(region.is_registered(&pd));
            }
        }
        Err(reason) => println!("not registered: {reason}"),
    }
    println!("{:#?}", pool.stats());
    Ok(())
}

#[test]
fn the_slice_is_found() {
    main().unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_region_is_registered_for_rdma() {
    verbs_core::devices().unwrap();
    main().unwrap();
}
