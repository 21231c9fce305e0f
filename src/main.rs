fn main() -> std::process::ExitCode {
    ckpt_sync::main()
}
