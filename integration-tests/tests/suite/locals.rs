//! Values kept with a stream.

use crate::prelude::*;

on_both!(
    a_value_is_built_once_for_each_stream_and_type,
    a_failed_build_is_tried_again,
    threads_that_race_get_one_value,
    a_value_is_released_after_its_stream_and_that_streams_work,
    a_lanes_workspace_lasts_until_its_parent_goes,
);

fn a_value_is_built_once_for_each_stream_and_type(runtime: &Runtime) -> Result<()> {
    let (device, stream) = open(runtime)?;
    assert_eq!(*stream.local(|| Ok(1u32))?, 1);
    assert_eq!(*stream.clone().local(|| Ok(2u32))?, 1);
    assert_eq!(*stream.local(|| Ok(3u64))?, 3);
    assert_eq!(*device.stream()?.local(|| Ok(4u32))?, 4);
    assert_eq!(*device.stream()?.local(|| Ok(5u32))?, 5, "the next holder starts afresh");
    Ok(())
}

fn a_failed_build_is_tried_again(runtime: &Runtime) -> Result<()> {
    let (_, stream) = open(runtime)?;
    refused(stream.local::<u32>(|| Err("no room".into())), ErrorKind::Other, "no room");
    panics("halfway", || stream.local::<u32>(|| panic!("halfway")));
    assert_eq!(*stream.local(|| Ok(u32::from(*stream.local(|| Ok(7u8))?)))?, 7);
    Ok(())
}

fn threads_that_race_get_one_value(runtime: &Runtime) -> Result<()> {
    let ((_, stream), all_building) = (open(runtime)?, std::sync::Barrier::new(4));
    let values = on_threads(4, |thread| {
        let build = || {
            all_building.wait();
            Ok(thread)
        };
        Ok(*stream.local(build)?)
    })?;
    assert_eq!(values, [values[0]; 4]);
    Ok(())
}

fn a_value_is_released_after_its_stream_and_that_streams_work(runtime: &Runtime) -> Result<()> {
    let ((device, stream), (value, watch)) = (open(runtime)?, watched());
    let bystander = device.stream()?;
    stream.local(|| Ok(value))?;
    let gate = Gate::close(&stream)?;
    stream.work("user").submit()?;
    drop(stream);
    drop(bystander.completion());
    assert!(watch.is_alive());
    gate.open();
    device.synchronize()?;
    assert!(!watch.is_alive());
    Ok(())
}

fn a_lanes_workspace_lasts_until_its_parent_goes(runtime: &Runtime) -> Result<()> {
    let ((device, stream), (value, watch)) = (open(runtime)?, watched());
    let workspace = || {
        stream.fork(2, |lanes| {
            let lane = lanes.get(1)?;
            let workspace = lane.local(|| Ok((lane.alloc::<u32>(8)?, value.clone())))?;
            lane.fill(&workspace.0, 1).map(|()| workspace.0.addresses())
        })
    };
    assert_eq!(workspace()?, workspace()?);
    drop(value);
    device.synchronize()?;
    assert!(watch.is_alive());
    drop(stream);
    device.synchronize()?;
    assert!(!watch.is_alive());
    Ok(())
}

/// The mock skips device closures.
mod handles {
    use super::*;

    integration_tests::on_gpu!(a_handle_lives_as_long_as_a_graph_that_used_it);

    fn a_handle_lives_as_long_as_a_graph_that_used_it(runtime: &Runtime) -> Result<()> {
        let ((device, stream), (handle, watch)) = (open(runtime)?, watched());
        let graph = stream.capture(|stream| {
            stream.work("gemm").device(|gpu| Ok(gpu.local(|| Ok(handle)).map(drop)?)).submit()
        })?;
        drop(stream);
        device.synchronize()?;
        assert!(watch.is_alive());
        drop(graph);
        device.synchronize()?;
        assert!(!watch.is_alive());
        Ok(())
    }
}
