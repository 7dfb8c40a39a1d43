//! Turns a kernel's statements into closures. Literals and symbols become registers, and calls are inlined.

use std::collections::HashMap;

use crate::block::Block;
use crate::global_memory::GlobalMemory;
use crate::instructions;
use crate::parser::{Function, Statement, Variable, parse_function, parse_literal, parse_variable};
use crate::warp::{Mask, Register, Warp};

/// The first registers of every kernel. Each name has the components `x`, `y` and `z`.
pub const SPECIAL_REGISTERS: [&str; 4] = ["%tid", "%ntid", "%ctaid", "%nctaid"];
/// The alignment of dynamic shared memory, which the swizzle of `wgmma` depends on.
const DYNAMIC_SHARED_ALIGNMENT: usize = 1024;

pub enum Control {
    Continue,
    /// Holds an index into [`Kernel::labels`].
    Branch(usize),
    Exit,
    /// The instruction must be executed again.
    Blocked,
}

pub type Operation = Box<dyn Fn(&mut Warp, &mut Block, Mask) -> Control + Send + Sync>;

pub struct Instruction {
    pub guard: Option<(Register, bool)>,
    /// Whether all lanes of the warp must execute it together.
    pub is_collective: bool,
    pub operation: Operation,
    pub text: String,
}

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub instructions: Vec<Instruction>,
    /// Instruction indexes.
    pub labels: Vec<usize>,
    /// The initial value of each register.
    pub registers: Vec<u64>,
    pub parameters: Vec<Variable>,
    pub static_shared_size: usize,
    pub local_size: usize,
}

/// The names of the kernel, or of one inlined call.
#[derive(Default)]
struct Scope {
    registers: HashMap<String, Register>,
    labels: HashMap<String, usize>,
    is_call: bool,
}

pub struct Compiler<'a> {
    module: &'a str,
    memory: &'a mut GlobalMemory,
    kernel: Kernel,
    scope: Scope,
    dynamic_shared_symbols: Vec<Register>,
}

pub fn compile_kernel(module: &str, name: &str, memory: &mut GlobalMemory) -> Kernel {
    let Function { parameters, statements } = parse_function(module, name);
    let registers = vec![0; 3 * SPECIAL_REGISTERS.len()];
    let kernel = Kernel { name: name.into(), parameters, registers, ..Kernel::default() };
    let mut compiler = Compiler { module, memory, kernel, scope: Scope::default(), dynamic_shared_symbols: Vec::new() };
    compiler.compile_body(&statements);
    let mut kernel = compiler.kernel;
    for symbol in compiler.dynamic_shared_symbols {
        kernel.static_shared_size = kernel.static_shared_size.next_multiple_of(DYNAMIC_SHARED_ALIGNMENT);
        kernel.registers[symbol] = kernel.static_shared_size as u64;
    }
    kernel
}

impl Compiler<'_> {
    fn compile_body(&mut self, statements: &[Statement]) {
        for statement in statements {
            statement.labels.iter().for_each(|label| self.define_label(label));
            let operation: Operation = match statement.opcode[0].as_str() {
                // A declaration or a pragma.
                "" => continue,
                "call" => {
                    self.inline_call(statement);
                    continue;
                }
                "bra" => self.compile_branch(&statement.operands[0][0]),
                "ret" if self.scope.is_call => self.compile_branch("return"),
                "ret" => Box::new(|_, _, _| Control::Exit),
                _ => instructions::compile(self, statement)
                    .unwrap_or_else(|| panic!("unsupported instruction `{}`", statement.text)),
            };
            let guard = statement.guard.as_ref().map(|(name, expected)| (self.get_register(name), *expected));
            let is_collective = statement.opcode.iter().any(|part| part == "sync" || part == "bar");
            self.kernel.instructions.push(Instruction {
                guard,
                is_collective,
                operation,
                text: statement.text.clone(),
            });
        }
    }

    fn compile_branch(&mut self, label: &str) -> Operation {
        let label = self.get_label(label);
        Box::new(move |_, _, _| Control::Branch(label))
    }

    fn inline_call(&mut self, call: &Statement) {
        let [result, name, arguments] = &call.operands[..] else { panic!("unsupported call `{}`", call.text) };
        let function = parse_function(self.module, &name[0]);
        let bindings = function.parameters.iter().zip(result.iter().chain(arguments));
        let registers = bindings.map(|(formal, actual)| (formal.name.clone(), self.get_register(actual))).collect();
        let caller = std::mem::replace(&mut self.scope, Scope { registers, labels: HashMap::new(), is_call: true });
        self.compile_body(&function.statements);
        self.define_label("return");
        self.scope = caller;
    }

    fn get_label(&mut self, name: &str) -> usize {
        *self.scope.labels.entry(name.into()).or_insert_with(|| {
            self.kernel.labels.push(usize::MAX);
            self.kernel.labels.len() - 1
        })
    }

    /// Inline assembly repeats its labels. Each definition shadows the last, which is correct for backward branches.
    fn define_label(&mut self, name: &str) {
        let mut label = self.get_label(name);
        if self.kernel.labels[label] != usize::MAX {
            self.scope.labels.remove(name);
            label = self.get_label(name);
        }
        self.kernel.labels[label] = self.kernel.instructions.len();
    }

    pub fn find_parameter(&self, name: &str) -> Option<usize> {
        self.kernel.parameters.iter().position(|parameter| parameter.name == name)
    }

    /// The register that holds a named register's value, a literal, or a symbol's address.
    pub fn get_register(&mut self, name: &str) -> Register {
        if let Some((special, component)) = name.split_once('.') {
            let index = SPECIAL_REGISTERS.iter().position(|&known| known == special).expect("a special register");
            return 3 * index + "xyz".find(component).unwrap();
        }
        if let Some(&register) = self.scope.registers.get(name) {
            return register;
        }
        let register = self.kernel.registers.len();
        let value = parse_literal(name).or_else(|| self.allocate_symbol(name, register));
        self.kernel.registers.push(value.unwrap_or(u64::MAX));
        self.scope.registers.insert(name.into(), register);
        register
    }

    fn allocate_symbol(&mut self, name: &str, register: Register) -> Option<u64> {
        if name.starts_with('%') {
            return None;
        }
        let pattern = format!("{name}[");
        let declaration = self.module.lines().find(|line| line.contains(&pattern))?;
        let variable = parse_variable(declaration);
        let append = |size: &mut usize| {
            *size = size.next_multiple_of(variable.alignment) + variable.size;
            (*size - variable.size) as u64
        };
        Some(match declaration.split_whitespace().next()? {
            ".shared" => append(&mut self.kernel.static_shared_size),
            ".local" => append(&mut self.kernel.local_size),
            ".extern" => {
                self.dynamic_shared_symbols.push(register);
                0
            }
            _ => {
                let initializer = declaration.split(['{', '}']).nth(1).unwrap_or("0");
                let mut bytes: Vec<u8> = initializer.split(',').map(|byte| byte.trim().parse().unwrap()).collect();
                bytes.resize(variable.size, 0);
                self.memory.insert(bytes)
            }
        })
    }
}
