//! Differentiates the sum of `x * x` through plait.h, with no crate:
//! `rustc --edition 2021 gradient.rs $(pkg-config --libs plait)`
use std::ffi::{c_char, c_void, CStr};
use std::ptr::{null, null_mut};

type Raw = *mut c_void;
type Status = i32;
type Result<T> = std::result::Result<T, String>;

const F32: i32 = 12;
const OPTION_HANDLE: i32 = 4;

#[repr(C)]
struct Dim {
    length: i64,
    name: *const c_char,
}

#[repr(C)]
struct PlaitOption {
    name: *const c_char,
    kind: i32,
    integer: i64,
    real: f64,
    pointer: *const c_void,
    count: usize,
}

#[rustfmt::skip]
extern "C" {
    fn plait_last_error() -> *const c_char;
    fn plait_release(handle: Raw);
    fn plait_array_create(dtype: i32, shape: *const i64, rank: usize, data: *const c_void, size: usize,
                          options: *const PlaitOption, option_count: usize, array: *mut Raw) -> Status;
    fn plait_array_read(array: Raw, data: *mut c_void, size: usize) -> Status;
    fn plait_graph_create(options: *const PlaitOption, option_count: usize, graph: *mut Raw) -> Status;
    fn plait_graph_input(graph: Raw, name: *const c_char, dtype: i32, shape: *const Dim, rank: usize,
                         tensor: *mut Raw) -> Status;
    fn plait_apply(operation: *const c_char, operands: *const Raw, operand_count: usize,
                   attributes: *const PlaitOption, attribute_count: usize, result: *mut Raw) -> Status;
    fn plait_gradients(loss: Raw, tensors: *const Raw, count: usize, gradients: *mut Raw) -> Status;
    fn plait_tensors_data(list: Raw) -> *const Raw;
    fn plait_compile(outputs: *const Raw, output_count: usize, options: *const PlaitOption,
                     option_count: usize, executable: *mut Raw) -> Status;
    fn plait_executable_run(executable: Raw, feeds: *const PlaitOption, feed_count: usize,
                            options: *const PlaitOption, option_count: usize, outputs: *mut Raw) -> Status;
    fn plait_outputs_at(outputs: Raw, position: usize, array: *mut Raw) -> Status;
}

fn check(status: Status) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(unsafe { CStr::from_ptr(plait_last_error()) }.to_string_lossy().into_owned()),
    }
}

/// Owns a handle of any kind.
struct Handle(Raw);

impl Handle {
    fn new(create: impl FnOnce(*mut Raw) -> Status) -> Result<Handle> {
        let mut raw = null_mut();
        check(create(&mut raw))?;
        Ok(Handle(raw))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        unsafe { plait_release(self.0) }
    }
}

fn apply(operation: &CStr, operands: &[&Handle]) -> Result<Handle> {
    let raw: Vec<Raw> = operands.iter().map(|operand| operand.0).collect();
    Handle::new(|out| unsafe { plait_apply(operation.as_ptr(), raw.as_ptr(), raw.len(), null(), 0, out) })
}

fn main() -> Result<()> {
    let graph = Handle::new(|out| unsafe { plait_graph_create(null(), 0, out) })?;
    let length = Dim { length: -1, name: c"n".as_ptr() };
    let x = Handle::new(|out| unsafe { plait_graph_input(graph.0, c"x".as_ptr(), F32, &length, 1, out) })?;
    let loss = apply(c"sum", &[&apply(c"multiply", &[&x, &x])?])?;
    let gradients = Handle::new(|out| unsafe { plait_gradients(loss.0, &x.0, 1, out) })?;
    let executable =
        Handle::new(|out| unsafe { plait_compile(plait_tensors_data(gradients.0), 1, null(), 0, out) })?;

    let values = [1.0f32, -2.0, 3.5];
    let size = size_of_val(&values);
    let array = Handle::new(|out| unsafe {
        plait_array_create(F32, &3, 1, values.as_ptr().cast(), size, null(), 0, out)
    })?;
    let feed = PlaitOption {
        name: c"x".as_ptr(),
        kind: OPTION_HANDLE,
        integer: 0,
        real: 0.0,
        pointer: array.0,
        count: 0,
    };
    let outputs = Handle::new(|out| unsafe { plait_executable_run(executable.0, &feed, 1, null(), 0, out) })?;
    let result = Handle::new(|out| unsafe { plait_outputs_at(outputs.0, 0, out) })?;

    let mut gradient = [0.0f32; 3];
    check(unsafe { plait_array_read(result.0, gradient.as_mut_ptr().cast(), size) })?;
    println!("the gradient at {values:?} is {gradient:?}");
    assert_eq!(gradient, [2.0, -4.0, 7.0]);

    let error = apply(c"matmul", &[&x]).err().expect("one operand is too few");
    println!("a mistake gives: {error}");
    Ok(())
}
