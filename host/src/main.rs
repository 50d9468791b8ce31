/// Calls allocate on one thread and free on another, on which the system's allocator spends a sixth of their time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    fairing::cli::main()
}
