//! Splits the PTX that nvcc emits into functions, statements and operands.

pub struct Function {
    /// Declarations. For a `.func`, the return value comes first.
    pub parameters: Vec<Variable>,
    pub statements: Vec<Statement>,
}

pub struct Variable {
    pub name: String,
    pub size: usize,
    pub alignment: usize,
}

#[derive(Default)]
pub struct Statement {
    pub labels: Vec<String>,
    /// The predicate register, and the value that it must have.
    pub guard: Option<(String, bool)>,
    /// The mnemonic, followed by its modifiers.
    pub opcode: Vec<String>,
    /// A vector or an argument list has several elements. An address has its base and its offset.
    pub operands: Vec<Vec<String>>,
    pub text: String,
}

/// The size in bytes of a type such as `u32` or `bf16`.
pub fn get_type_size(name: &str) -> Option<usize> {
    let bits: usize = name.strip_prefix("bf").or(name.strip_prefix(['b', 'f', 's', 'u']))?.parse().ok()?;
    Some(bits / 8)
}

/// Parses a declaration such as `.shared .align 16 .b8 name[256]`.
pub fn parse_variable(declaration: &str) -> Variable {
    let words: Vec<&str> = declaration.split(['=', ';']).next().unwrap().split_whitespace().collect();
    let element_size = words.iter().find_map(|word| get_type_size(word.strip_prefix('.')?)).unwrap();
    let alignment = words.windows(2).find(|pair| pair[0] == ".align").map(|pair| pair[1].parse().unwrap());
    let (name, count) = words[words.len() - 1].split_once('[').unwrap_or((words[words.len() - 1], "1"));
    let count = count.trim_end_matches(']').parse().unwrap_or(0);
    Variable { name: name.into(), size: element_size * count, alignment: alignment.unwrap_or(element_size) }
}

pub fn parse_function(module: &str, name: &str) -> Function {
    let name_offset = module.find(&format!(" {name}(")).unwrap_or_else(|| panic!("the module has no function {name}"));
    let lines = module[module[..name_offset].rfind('\n').unwrap_or(0)..].lines();
    let mut text = String::new();
    let mut depth = 0;
    for line in lines.map(|line| line.split("//").next().unwrap()) {
        text.extend([line, " "]);
        depth += line.matches('{').count();
        depth -= line.matches('}').count();
        if depth == 0 && line.contains('}') {
            break;
        }
    }
    let (header, body) = text.split_once('{').unwrap();
    let parameters = header.split(['(', ')', ',']).filter(|part| part.contains(".param")).map(parse_variable).collect();
    Function { parameters, statements: body.split(';').map(parse_statement).collect() }
}

fn parse_statement(text: &str) -> Statement {
    let mut statement = Statement::default();
    let mut rest = text;
    loop {
        rest = rest.trim_start_matches([' ', '\t', '{', '}']);
        let (word, after_word) = rest.split_once([' ', '\t']).unwrap_or((rest, ""));
        if let Some(label) = word.strip_suffix(':') {
            statement.labels.push(label.into());
        } else if let Some(guard) = word.strip_prefix('@') {
            statement.guard = Some((guard.trim_start_matches('!').into(), !guard.starts_with('!')));
        } else {
            statement.opcode = word.split('.').map(String::from).collect();
            statement.operands = parse_operands(after_word);
            statement.text = rest.split_whitespace().collect::<Vec<_>>().join(" ");
            return statement;
        }
        rest = after_word;
    }
}

fn parse_operands(text: &str) -> Vec<Vec<String>> {
    let mut is_nested = false;
    let operands = text.split(|character| {
        is_nested = "{([".contains(character) || is_nested && !"})]".contains(character);
        character == ',' && !is_nested
    });
    let split_elements = |operand: &str| {
        let elements = operand.split(|character| "{}()[],+| \t".contains(character));
        elements.filter(|element| !element.is_empty()).map(String::from).collect()
    };
    operands.map(split_elements).collect()
}

/// The bits of an integer or a hexadecimal floating-point literal.
pub fn parse_literal(text: &str) -> Option<u64> {
    let text = text.trim_end_matches('U');
    match text.get(..2) {
        Some("0f" | "0d" | "0x") => u64::from_str_radix(&text[2..], 16).ok(),
        _ => text.parse::<i128>().ok().map(|value| value as u64),
    }
}
