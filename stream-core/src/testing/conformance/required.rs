//! What every backend must do.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use bytemuck::Pod;

use super::{Case, Scene, require, same};
use crate::{Device, EventOptions, GraphCache, Priority, Result, Stream, StreamOptions};

pub(super) const CASES: &[Case] = &[
    ("device description", device_description),
    ("transfers", transfers),
    ("copies of rows", copies_of_rows),
    ("fills", fills),
    ("allocations", allocations),
    ("pinned memory", pinned_memory),
    ("stream order", stream_order),
    ("stream wait", |device| host_learns(device, Stream::synchronize)),
    ("stream query", |device| host_learns(device, |stream| poll(|| stream.query()))),
    ("device wait", |device| host_learns(device, |_| device.synchronize())),
    ("event orders streams", event_orders_streams),
    ("event recorded again", event_recorded_again),
    ("event wait", event_wait),
    ("event query", event_query),
    ("destruction with work pending", destruction_with_work_pending),
    ("priorities", priorities),
    ("forks", forks),
    ("work", work),
    ("cached steps", cached_steps),
    ("other threads", other_threads),
];

/// How long a query may go on saying "not done".
const PATIENCE: Duration = Duration::from_secs(30);

fn poll(done: impl Fn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !done()? {
        require(start.elapsed() < PATIENCE, "the query never says that the work is done")?;
        std::thread::yield_now();
    }
    Ok(())
}

fn device_description(device: &Device) -> Result<()> {
    let (name, levels) = (device.runtime().backend_name(), device.priority_range());
    require(!name.is_empty() && name == name.to_lowercase(), format!("the name is {name:?}"))?;
    require(levels.contains(&0), format!("the priority levels {levels:?} lack the normal one"))?;
    require(device.total_memory() > 0, "the device has no memory")?;
    require(device.multiprocessors() > 0, "the device has no multiprocessors")
}

fn transfers(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    for len in [0, 1, 3, 256, 4097, 100_003] {
        let values: Vec<u8> = (0..len).map(|i| (i % 251) as u8).collect();
        let (source, target) = (stream.upload(&values)?, stream.upload(&vec![7; len + 2])?);
        stream.copy(&source, &target.slice(1..=len))?;
        let expected = [&[7], &values[..], &[7]].concat();
        same(&format!("a copy of {len} bytes"), &stream.download(&target)?, &expected)?;
    }
    Ok(())
}

fn copies_of_rows(device: &Device) -> Result<()> {
    let (stream, host) = (device.stream()?, device.pinned::<u8>(5)?);
    let matrix = stream.upload(&[1_u8, 2, 3, 4, 5, 6, 7, 8])?;
    let (left, right) = (matrix.strided(2, 2, 4)?, matrix.slice(2..).strided(2, 2, 4)?);
    stream.copy_2d(&left, &host.strided(2, 2, 3)?)?;
    stream.copy_2d(&right, &left)?;
    stream.copy_2d(&host.strided(2, 2, 3)?, &right)?;
    same("rows in pinned memory", &host.read()?, &[1, 2, 0, 5, 6])?;
    same("a matrix with its columns swapped", &stream.download(&matrix)?, &[3, 4, 1, 2, 7, 8, 5, 6])
}

fn fills(device: &Device) -> Result<()> {
    fn fill<T: Pod + PartialEq + std::fmt::Debug>(stream: &Stream, value: T) -> Result<()> {
        let mut expected = [T::zeroed(); 7];
        let buffer = stream.upload(&expected)?;
        stream.fill(&buffer.slice(1..6), value)?;
        expected[1..6].fill(value);
        same(&format!("a fill with {value:?}"), &stream.download(&buffer)?, &expected)
    }
    let stream = device.stream()?;
    fill(&stream, 1_u8)?;
    fill(&stream, 0x0102_u16)?;
    fill(&stream, 0x0102_0304_u32)?;
    // The core makes these from strided fills of each width.
    fill(&stream, [1_u8, 2, 3])?;
    fill(&stream, [0x0102_u16, 0x0304, 0x0506])?;
    fill(&stream, 0x0102_0304_0506_0708_u64)
}

fn allocations(device: &Device) -> Result<()> {
    let (stream, mut held) = (device.stream()?, Vec::new());
    for i in 1..=24_u8 {
        let buffer = stream.alloc::<u8>(usize::from(i) * 37)?;
        let address = buffer.addresses().start;
        require(address.is_multiple_of(256), format!("{address:#x} is not aligned to 256 bytes"))?;
        stream.fill(&buffer, i)?;
        // Two in three are freed while their fills are pending.
        if i % 3 == 0 {
            held.push((i, buffer));
        }
    }
    held.iter().try_for_each(|(i, buffer)| {
        same("a buffer among others", &stream.download(buffer)?, &vec![*i; buffer.len()])
    })
}

fn pinned_memory(device: &Device) -> Result<()> {
    let (scene, host) = (Scene::new(device)?, device.pinned::<u32>(1)?);
    scene.write_late(&scene.a, 1)?;
    scene.a.copy(&scene.x, &host)?;
    same("pinned memory after a copy into it", &host.read()?, &[1])?;
    host.write()?[0] = 2;
    scene.write_late(&scene.a, 3)?;
    scene.a.copy(&host, &scene.x)?;
    host.write()?[0] = 4;
    scene.expect(&scene.a, 2, "after a copy from pinned memory")
}

fn stream_order(device: &Device) -> Result<()> {
    let scene = Scene::new(device)?;
    let log = scene.a.alloc::<u32>(32)?;
    for i in 0..32 {
        scene.a.fill(&scene.x, i as u32)?;
        scene.a.copy(&scene.x, &log.slice(i..=i))?;
    }
    same("each copy after its fill", &scene.a.download(&log)?, &Vec::from_iter(0..32))
}

/// Checks that once `wait` returns, a late write on the stream that it is given is done.
fn host_learns(device: &Device, wait: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
    let scene = Scene::new(device)?;
    scene.write_late(&scene.a, 1)?;
    wait(&scene.a)?;
    scene.expect(&scene.b, 1, "after the host was told that the write was done")
}

fn event_wait(device: &Device) -> Result<()> {
    [false, true].into_iter().try_for_each(|sleeping| {
        let mut event = device.event_with(EventOptions::new().sleeping(sleeping))?;
        host_learns(device, |stream| event.record(stream).and_then(|()| event.synchronize()))
    })
}

fn event_query(device: &Device) -> Result<()> {
    host_learns(device, |stream| stream.record().and_then(|event| poll(|| event.query())))
}

fn event_orders_streams(device: &Device) -> Result<()> {
    let (scene, relay) = (Scene::new(device)?, device.stream()?);
    scene.write_late(&scene.a, 1)?;
    scene.b.wait(&scene.a.record()?)?;
    scene.expect(&scene.b, 1, "after a wait for the writer's event")?;
    scene.write_late(&scene.a, 2)?;
    relay.wait_stream(&scene.a)?;
    scene.b.wait_stream(&relay)?;
    scene.expect(&scene.b, 2, "after a wait for a stream that only waited for the writer")
}

fn event_recorded_again(device: &Device) -> Result<()> {
    let (scene, idle) = (Scene::new(device)?, device.stream()?);
    scene.write_late(&scene.a, 1)?;
    let mut event = scene.a.record()?;
    scene.b.wait(&event)?;
    event.record(&idle)?;
    scene.expect(&scene.b, 1, "after a wait that came before the second record")?;
    scene.write_late(&scene.a, 2)?;
    event.record(&scene.a)?;
    scene.b.wait(&event)?;
    scene.expect(&scene.b, 2, "after a wait that came after the third record")
}

fn destruction_with_work_pending(device: &Device) -> Result<()> {
    let scene = Scene::new(device)?;
    let stream = device.stream_with(StreamOptions::new().destroy_on_drop(true))?;
    let mut event = device.event_with(EventOptions::new().destroy_on_drop(true))?;
    scene.write_late(&stream, 1)?;
    event.record(&stream)?;
    scene.b.wait(&event)?;
    drop((stream, event));
    scene.expect(&scene.b, 1, "after a wait for a destroyed event of a destroyed stream")
}

fn priorities(device: &Device) -> Result<()> {
    let scene = Scene::new(device)?;
    device.priority_range().zip(1..).try_for_each(|(level, value)| {
        let stream = device.stream_with(Priority::exact(level))?;
        stream.fill(&scene.x, value)?;
        scene.expect(&stream, value, &format!("at priority {level}"))
    })
}

fn forks(device: &Device) -> Result<()> {
    let scene = Scene::new(device)?;
    let out = scene.a.upload(&[0; 4])?;
    scene.write_late(&scene.a, 1)?;
    scene.a.fork(2, |outer| {
        (0..2).try_for_each(|i| {
            outer.get(i)?.fork(2, |inner| {
                let half = out.slice(2 * i..);
                (0..2).try_for_each(|j| inner.get(j)?.copy(&scene.x, &half.slice(j..=j)))
            })
        })
    })?;
    same("what each lane saw", &scene.a.download(&out)?, &[1; 4])
}

/// Cached steps must work with no graphs too. They use graphs if the device says that it has them.
fn cached_steps(device: &Device) -> Result<()> {
    let scene = Scene::new(device)?;
    let out = scene.a.upload(&[0; 3])?;
    for (planned, value) in [(false, 1), (true, 3)] {
        let mut cache = GraphCache::new().bypass(false).planned(planned);
        for value in [value, value + 1] {
            cache.run(&scene.a, |stream| {
                scene.write_late(stream, value)?;
                (0..3).try_for_each(|i| stream.copy(&scene.x, &out.slice(i..=i)))
            })?;
            same("what a step wrote", &scene.a.download(&out)?, &[value; 3])?;
        }
    }
    Ok(())
}

fn work(device: &Device) -> Result<()> {
    let (scene, launches) = (Scene::new(device)?, AtomicU32::new(0));
    scene.write_late(&scene.a, 1)?;
    let work = scene.a.work("increment").reads(&scene.x).writes(&scene.x);
    work.device(|gpu| {
        gpu.ptr(&scene.x)?;
        launches.fetch_add(1, Ordering::Relaxed);
        Ok(())
    })
    .twin(|host| host.update::<u32>(1, |x| x[0] += 1))
    .submit()?;
    let simulated = u32::from(device.runtime().is_simulated());
    same("calls of the device closure", &[launches.into_inner()], &[1 - simulated])?;
    scene.expect(&scene.a, 1 + simulated, "after work whose twin adds one")
}

/// Every kind of object is made on one thread, and used on another that has set nothing up.
fn other_threads(device: &Device) -> Result<()> {
    fn elsewhere<T: Send>(body: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| scope.spawn(body).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
    let scene = elsewhere(|| Scene::new(device))?;
    let event = elsewhere(|| scene.write_late(&scene.a, 1).and_then(|()| scene.a.record()))?;
    elsewhere(|| scene.b.wait(&event))?;
    elsewhere(|| scene.expect(&scene.b, 1, "with each call on a thread of its own"))?;
    elsewhere(|| {
        drop((scene, event));
        device.trim()
    })
}
